from pathlib import Path

import pytest
import torch

from recipe_engine import RecipeError, load_recipe
from recipe_engine.config.writer import to_yaml
from tests.parts import Stop, Typed

HEAD = "_base_: smoke/full\ncallbacks:\n  x:\n    _target_: tests.parts.Typed\n"


def write(text, name="my.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return name


def typed(*lines):
    """A recipe whose fifth line is the first of `lines`."""
    return write(HEAD + "".join(f"    {line}\n" for line in lines))


def options(path, overrides=None, slot="callbacks.x"):
    return load_recipe(path, overrides).specs[slot].options


def problems(path, overrides=None):
    with pytest.raises(RecipeError) as caught:
        load_recipe(path, overrides)
    return caught.value.problems


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("rate: 2e-5", 2e-5),
        ("rate: '2e-5'", 2e-5),
        ("count: 5e4", 50_000),
        ("count: 1_000", 1000),
        ("count: 010", 10),
        ("limit: none", None),
        ("limit: None", None),
        ("mode: none", "none"),
        ("switch: yes", True),
        ("untyped: 1e-3", 1e-3),
        *[(f"text: {text}", text) for text in ["no", "010", "1:30", "1.10", "1234e56", "none", "2024-01-05", ".inf"]],
        ("names: [no, 1.10, '*.q_proj']", ["no", "1.10", "*.q_proj"]),
        ("place: 007", Path("007")),
        ("stops: [{label: 1.10, after: 1e1}]", [Stop("1.10", 10)]),
        ("anything: {a: 1e-3, b: '7', c: off, 0: x}", {"a": 1e-3, "b": "7", "c": False, 0: "x"}),
        (r"text: \${x^2}$", "${x^2}$"),
    ],
)
def test_a_value_means_what_its_option_expects(line, expected):
    (value,) = options(typed(line)).values()
    assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("text: ### Answer:", "as a comment"),
        ("text: {question}", "as a mapping"),
        ("text: {question} and more", "start of a mapping"),
        ("text: {{ messages }}", "as a mapping"),
        ("text: {% for m in messages %}", "start of a mapping"),
        ("text: Answer: yes", "second colon"),
        ("names: [*.q_proj]", "leading *"),
        ("text: *.q_proj", "leading *"),
        ("rate:1e-5", "space is missing"),
        ("\xa0rate: 1", "no-break space"),
        ("\trate: 1", "tab"),
        ("text: ${x^2}$", r"write \${"),
        ("text: '${{ x }}'", r"write \${"),
        ("text: ${optimizer.lrr}", "Did you mean optimizer.lr?"),
        ("text: ${oc.env:NEVER_SET}", "NEVER_SET is not set"),
        ("text: ${callbacks.x.text}", "cannot be resolved"),
        ("text: ???", "has no value yet"),
        ("text: !include other.yaml", "as a tag"),
        ("rate: true", "must be a number"),
        ("untyped: true", "must be a number"),
        ("rate: .inf", "finite"),
        ("rate: .nan", "finite"),
        ("rate: inf", "finite"),
        ("rate: 0,001", "must be a number"),
        ("rate:", "must be a number"),
        ("count: 1.5", "must be an integer"),
        ("mode: maen", "Did you mean mean?"),
        ("names: q_proj", "Write it as [q_proj]"),
        ("stops: [{label: a, aftr: 2}]", "stops.0.aftr is not an option"),
        ("cuont: 1", "cuont is not an option of Typed. Did you mean count?"),
        ("_target_: tests.parts.Heir", "already set at my.yaml:4"),
    ],
)
def test_a_slip_is_refused_with_its_line_and_cause(line, cause):
    (problem,) = problems(typed(line))
    assert problem.startswith("my.yaml:5: ") and cause in problem


def test_all_errors_come_at_once_each_with_its_own_file_and_line():
    write("_base_: smoke/lora_swap\nswap:\n  prefech: 1\n", "base.yaml")
    write("_base_: base.yaml\noptimiser: {lr: 1}\nclip_grad_norm:\n  max_norm: 0\nprecision: bf61\nlr: 1\n")
    assert sorted(problems("my.yaml", {"peft.rank": -1})) == [
        "base.yaml:3: swap.prefech is not an option of LayerSwap. Did you mean prefetch?",
        "my.yaml:2: optimiser is not a key of a recipe. Did you mean optimizer?",
        "my.yaml:4: clip_grad_norm.max_norm must be greater than 0, not 0.",
        "my.yaml:5: precision must be 'auto', 'fp32', 'bf16' or 'fp16', not bf61. Did you mean bf16?",
        "my.yaml:6: lr is not a key of a recipe. Did you mean optimizer.lr?",
        "override peft.rank: peft.rank must be greater than 0, not -1.",
    ]


def test_missing_slots_and_options_are_named():
    found = "\n".join(problems(write("dataset: {max_length: 5}\n")))
    assert all(f"{key} is missing" in found for key in ("model", "optimizer", "dataset.path"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(encoding):
    Path("my.yaml").write_bytes((HEAD + "    text: é\n").replace("\n", "\r\n").encode(encoding))
    assert options("my.yaml") == {"text": "é"}


def test_interpolation_keeps_text_as_typed_and_reads_the_environment(monkeypatch):
    monkeypatch.setenv("MY_RATE", "3e-4")
    lines = "text: 1.10", "names: ['v${callbacks.x.text}', '${callbacks.x.text}']", "anything: ${oc.env:MY_RATE}"
    found = options(typed(*lines, "count: ${oc.env:NEVER_SET,7}", "rate: ${optimizer.lr}"), {"optimizer.lr": 0.5})
    assert found == {"text": "1.10", "names": ["v1.10", "1.10"], "anything": 3e-4, "count": 7, "rate": 0.5}


def test_anchors_merge_and_own_keys_win():
    path = write(
        "_base_: smoke/full\ndataset: &d {path: my.yaml, max_length: 9}\nvalidation_dataset_b: {<<: *d, max_length: 5}"
    )
    assert options(path, slot="validation_dataset_b") == {"path": Path("my.yaml").resolve(), "max_length": 5}


def test_an_heir_merges_into_its_base_and_null_removes():
    path = write("_base_: smoke/lora_swap\npeft: {rank: null, alpha: 3}\nswap: null\n")
    assert options(path, slot="peft") == {"dropout": 0.1, "alpha": 3}
    assert "swap" not in load_recipe(path).specs


def test_a_cycle_of_bases_is_refused():
    write("_base_: my.yaml\n", "other.yaml")
    assert "other.yaml:1: _base_ leads back" in problems(write("_base_: other.yaml\n"))[0]


def test_a_key_creates_its_slot_but_null_does_not():
    assert options("smoke/full", {"peft.rank": 2}, "peft") == {"rank": 2}
    assert "swap" not in load_recipe("smoke/full", {"swap.prefetch": None, "callbacks.nothing": None}).specs


def test_slots_that_are_on_by_default_can_be_turned_off():
    assert {"checkpoint", "loggers.console"} <= load_recipe("smoke/full").specs.keys()
    off = load_recipe("smoke/full", {"checkpoint": None, "loggers.console": None})
    assert not {"checkpoint", "loggers.console"} & off.specs.keys()


def test_an_override_reaches_into_a_list():
    assert options(typed("names: [a, b]"), {"callbacks.x.names.1": "c"}) == {"names": ["a", "c"]}
    assert "no item 2" in problems("my.yaml", {"callbacks.x.names.2": "c"})[0]


def test_a_new_target_drops_the_options_that_it_lacks_and_says_so(caplog):
    path = write("_base_: smoke/full\noptimizer: {betas: [0.8, 0.9], weight_decay: 0.1}\n")
    assert options(path, {"optimizer._target_": "torch.optim.SGD"}, "optimizer") == {"lr": 3e-3, "weight_decay": 0.1}
    assert "dropped betas; kept lr, weight_decay" in caplog.text


def test_a_misspelling_beside_a_new_target_is_not_dropped():
    found = problems("smoke/full", {"optimizer.momentun": 0.9, "optimizer._target_": "torch.optim.SGD"})
    assert "Did you mean momentum?" in found[0]


def test_keyword_arguments_are_checked_against_the_parent_that_gets_them():
    heir = {"callbacks.x._target_": "tests.parts.Heir", "callbacks.x.own": 1}
    assert options(typed("text: 010"), heir) == {"text": "010", "own": 1}
    assert "Did you mean count?" in problems("my.yaml", heir | {"callbacks.x.cuont": 1})[0]


def test_nested_and_partial_targets_are_checked_and_built():
    nested = "anything: [{_target_: tests.parts.Typed}, {_target_: torch.optim.SGD, _partial_: true, lr: 2e-1}]"
    built = {}
    inner, make = load_recipe(typed(nested)).specs["callbacks.x"].build({"params": "not for a partial"}, built).anything
    assert isinstance(inner, Typed) and built["callbacks.x.anything.0"] is inner
    assert make([torch.zeros(1)]).defaults["lr"] == 0.2
    assert "callbacks.x.anything.1.lrr is not" in problems(typed(nested.replace("lr:", "lrr:")))[0]


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("torch.optim.AdamV", "torch.optim has no AdamV. Did you mean Adam"),
        ("torch.optin.AdamW", "Did you mean optim?"),
        ("troch.optim.AdamW", "there is no module troch. Did you mean torch?"),
        ("AdamW", "neither a dotted path"),
        ("absent.py:Thing", "there is no file absent.py"),
        ("needy.Thing", "needy was found, but it needs not_installed_anywhere"),
        ("needy.py:Thing", "needy.py was found, but it needs not_installed_anywhere"),
        ("faulty.Thing", "faulty.py:2 with ZeroDivisionError"),
        ("torch.nn.Identity", "cannot be Identity, which has no step"),
    ],
)
def test_a_bad_target_is_refused_for_its_real_cause(target, cause):
    write("import not_installed_anywhere\n", "needy.py")
    write("\n1 / 0\n", "faulty.py")
    (problem,) = problems("smoke/full", {"optimizer._target_": target})
    assert cause in problem


def test_needs_and_conflicts_come_with_their_reason():
    assert "needs frozen weights" in problems("smoke/full", {"transforms.x._target_": "tests.parts.NeedsFrozen"})[0]
    found = problems("smoke/full", {"peft": True, "transforms.t._target_": "tests.parts.Thaws"})
    assert "transforms.t cannot be used with peft: it would thaw them." in found[0]


def test_the_saved_recipe_loads_to_the_same_recipe_from_another_folder(monkeypatch, tmp_path):
    write("from recipe_engine import Callback\nclass Mine(Callback): ...\n", "project/beside.py")
    write("", "project/rows.jsonl")
    texts = ["${x}", "\\${x}", "no", "1e3", "null", "None", "???", "a\nb ", "# é: ", "", "C:\\x"]
    overrides = {
        "callbacks.x.anything": [text.replace("\\$", "\\\\$").replace("${", "\\${") for text in texts],
        "callbacks.mine._target_": "beside.py:Mine",
        "dataset.path": "rows.jsonl",
        "checkpoint": None,
    }
    first = load_recipe(write(HEAD + "    rate: 2e-5\n    limit: null\n", "project/my.yaml"), overrides)
    assert first.specs["callbacks.x"].options["anything"] == texts
    write(to_yaml(first), "elsewhere/saved.yaml")
    monkeypatch.chdir(tmp_path / "elsewhere")
    second = load_recipe("saved.yaml")
    assert {path: (spec.target, spec.options) for path, spec in second.specs.items()} == {
        path: (spec.target, spec.options) for path, spec in first.specs.items()
    }


@pytest.mark.parametrize(
    "line",
    [
        "anything: {account_key: hush1, sas_token: hush2, connection_string: hush3}",
        "text: sftp://me:hush@hush@host/a",
        "text: https://hush567890123456@host/a",
    ],
)
def test_secrets_are_found_in_their_other_forms(line):
    assert "hush" not in to_yaml(load_recipe(typed(line)))


def test_the_saved_recipe_holds_no_secret(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "from-the-environment")
    lines = "text: Bearer ${oc.env:MY_TOKEN}", "api_key: typed-in-the-file", "names: ['s3://me:pw1@bucket/a']"
    first = load_recipe(typed(*lines, "anything: {pad_token: <pad>}"))
    saved = to_yaml(first)
    assert "<pad>" in saved
    assert not any(secret in saved for secret in ("from-the-environment", "typed-in-the-file", "pw1"))
    monkeypatch.setenv("RECIPE_RUN_CALLBACKS_X_API_KEY", "typed-in-the-file")
    monkeypatch.setenv("RECIPE_RUN_CALLBACKS_X_NAMES_0", "pw1")
    assert options(write(saved, "saved.yaml")) == first.specs["callbacks.x"].options
