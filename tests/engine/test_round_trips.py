"""Seeded properties of the recipe's reader, its writer and the overrides."""

import json
from pathlib import Path

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from recipe_engine import RecipeError, load_recipe
from recipe_engine.cli.arguments import split_overrides
from recipe_engine.config.layers import merge_layers
from recipe_engine.config.reader import read_file, read_value
from recipe_engine.config.tree import Findings
from recipe_engine.config.writer import to_yaml

AWKWARD = [
    "${",
    "}",
    "\\",
    "no",
    "null",
    "1e3",
    "010",
    "???",
    "#",
    ": ",
    "\n",
    " ",
    "'",
    '"',
    "*",
    "-",
    "<<",
    "\x85",
    "~",
]
TEXTS = st.lists(st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8"), max_size=3), max_size=5).map("".join)
NAMES = st.text("abc-_ .é<", min_size=1, max_size=3)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3))
HEAD = {"model": {"pretrained_model_name_or_path": "a/b"}, "dataset": {"path": "/"}, "optimizer": {}}


def escaped(value):
    """As the manual says to write it: a backslash before each `${`, and those that were there doubled."""
    if isinstance(value, dict):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    if not isinstance(value, str):
        return value
    text, backslashes = "", 0
    for at, letter in enumerate(value):
        text += "\\" * (backslashes + 1) * value.startswith("${", at) + letter
        backslashes = backslashes + 1 if letter == "\\" else 0
    return text


def held_by(path):
    return repr(load_recipe(path).specs["callbacks.x"].options["anything"])


@settings(max_examples=60)
@given(VALUES, st.booleans(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_a_value_is_read_as_it_was_typed_and_is_read_the_same_once_it_is_saved(value, is_flow, encoding):
    class Quoting(yaml.SafeDumper):
        pass

    Quoting.add_representer(str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"'))
    document = HEAD | {"callbacks": {"x": {"_target_": "tests.parts.Typed", "anything": [escaped(value)]}}}
    text = yaml.dump(document, Dumper=Quoting, default_flow_style=is_flow, sort_keys=False)
    Path("my.yaml").write_text(text, encoding=encoding)
    assert held_by("my.yaml") == repr([value])
    Path("saved.yaml").write_text(saved := to_yaml(load_recipe("my.yaml")), encoding="utf-8")
    assert held_by("saved.yaml") == repr([value]) and to_yaml(load_recipe("saved.yaml")) == saved


KEYS = st.lists(st.sampled_from("abc"), min_size=1, max_size=3)
CHANGES = st.none() | st.integers(0, 9) | st.lists(st.integers(0, 9), max_size=2)


@given(st.lists(st.tuples(KEYS, CHANGES, st.sampled_from(["--{} ", "--{}=", "{}="])), max_size=6))
def test_overrides_in_any_form_do_what_assignments_to_a_dict_would(changes):
    expected, words = {"a": {"b": 1}}, ["my.yaml"]
    Path("my.yaml").write_text(yaml.safe_dump({"optimizer": expected}))
    for key, value, form in changes:
        parents = [expected]
        for name in key[:-1]:
            parents.append(parents[-1].get(name, {}) if isinstance(parents[-1], dict) else None)
        if not isinstance(parents[-1], dict):  # A key below a number or a list is refused, which other tests show.
            continue
        if value is None:
            parents[-1].pop(key[-1], None)
        else:
            for parent, name, child in zip(parents, key, [*parents[1:], value], strict=True):
                parent[name] = child
        start = form.format(".".join(["optimizer", *key]))
        words += [start.strip(), json.dumps(value)] if start.endswith(" ") else [start + json.dumps(value)]
    own, typed = split_overrides(words, ())
    findings = Findings()
    overrides = [(key.removeprefix("--"), read_value(text, key, findings)) for key, text in typed]
    merged = merge_layers(Path(*own), overrides, findings)[0].children["optimizer"]
    assert merged.texts() == json.loads(json.dumps(expected), parse_int=str) and not findings.errors


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*AWKWARD, "a: ", "\n  ", "[", "]", "{", "&a ", "*a", "!", "|", "\t", "? ", "\0"])))
def test_any_text_is_read_or_refused_with_its_line(pieces):
    Path("my.yaml").write_text("".join(pieces), encoding="utf-8")
    findings = Findings()
    try:
        read_file(Path("my.yaml"), findings)
    except RecipeError as error:
        findings.errors += error.problems
    assert all(problem.split(":")[0] == "my.yaml" and problem.split(":")[1].isdigit() for problem in findings.errors)
