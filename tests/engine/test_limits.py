"""A recipe past a limit is refused before it is expanded, and one just under it is read."""

from pathlib import Path

import pytest

from recipe_engine import RecipeError, load_recipe
from recipe_engine.config import limits

HEAD = "_base_: smoke/full\ncallbacks:\n  x:\n    _target_: tests.parts.Typed\n    anything:\n"


def holding(lines):
    return HEAD + "".join(f"      {line}\n" for line in lines)


def repeating(first, form, each, joint=", "):
    """Ten lines, each of which repeats the one before it nine times."""
    later = (form.format(n=n, all=joint.join([each.format(n=n - 1)] * 9)) for n in range(1, 11))
    return holding([first, *later])


PAST_A_LIMIT = {
    "aliases": (repeating("a0: &a0 [x]", "a{n}: &a{n} [{all}]", "*a{n}"), "50,000 values"),
    "merges": (repeating("a0: &a0 {x: 1}", "a{n}: &a{n} {{<<: [{all}]}}", "*a{n}"), "50,000 values"),
    "texts": (repeating("a0: x", "a{n}: {all}", "${{.a{n}}}", ""), "1,000,000 characters"),
    "selected texts": (repeating("a0: x", "a{n}: {all}", "${{oc.select:.a{n}}}", ""), "1,000,000 characters"),
    "lists": (repeating("a0: [x]", "a{n}: [{all}]", "'${{callbacks.x.anything.a{n}}}'"), "50,000 values"),
    "brackets": (holding(["[" * 1000 + "]" * 1000]), "50 deep"),
    "indentation": (holding(" " * depth + "a:" for depth in range(1000)), "50 deep"),
    "an anchor in itself": (holding(["&a [*a]"]), "50 deep"),
    "keys in each other": (holding(["a: ['${..b}']", "b: ['${..a}']"]), "50 deep"),
    "interpolations": (holding(["a: " + "${seed}" * 101]), "100 in a value"),
    "bytes": (HEAD + "#" * limits.MOST_BYTES, "4 MiB"),
    "mistakes": ("".join(f"key{number}: 1\n" for number in range(500)), "100 problems"),
}


@pytest.mark.parametrize(("text", "limit"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_a_recipe_past_a_limit_is_refused_with_that_limit(cli, text, limit):
    Path("my.yaml").write_text(text)
    result = cli("check", "my.yaml")
    assert result.status == 2 and limit in result.err and result.err.startswith("my.yaml")


def test_bases_that_repeat_each_other_are_refused():
    for number in range(30):
        Path(f"{number}.yaml").write_text(f"_base_: [{number + 1}.yaml, {number + 1}.yaml]")
    Path("30.yaml").write_text("seed: 1")
    with pytest.raises(RecipeError, match="more than 100 files"):
        load_recipe("0.yaml")


def test_overrides_have_the_same_limits(cli):
    assert "50 deep" in cli("check", "smoke/full", "--seed", "[" * 1000).err
    assert "50 deep" in cli("check", "smoke/full", "--" + ".".join("a" * 1000), "1").err
    endless = []
    endless.append(endless)
    with pytest.raises(RecipeError, match="50 deep"):
        load_recipe("smoke/full", {"seed": endless})


def test_a_run_with_a_value_nested_nearly_to_the_limit_is_saved_and_resumed(cli):
    Path("my.yaml").write_text(holding(["[" * 46 + "'${optimizer.lr}'" + "]" * 46]) + "step_scheduler: {max_steps: 1}")
    assert cli("my.yaml", "output_dir=run").status == 0
    assert "already finished" in cli("run/recipe.yaml").err


def test_a_strangers_run_is_under_the_same_limits(cli):
    Path("run").mkdir()
    Path("run/training.jsonl").write_text('{"step": 1, "loss": 1.0}\n')
    Path("run/recipe.yaml").write_text(PAST_A_LIMIT["aliases"][0])
    assert cli("report", "run").status == 0
