"""`recipe-run list`, and the reference and the schema that come from the same source."""

import importlib
import json
import pkgutil
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

import recipe_components
from recipe_engine import RecipeError, load_recipe
from recipe_engine.reference.catalogue import components
from tests.helpers import ROOT

RECIPES = [*sorted((ROOT / "recipes").rglob("*.yaml")), *(ROOT / "examples").rglob("*.yaml")]


@pytest.fixture(scope="module")
def validator():
    schema = json.loads((ROOT / "docs/recipe.schema.json").read_text(encoding="utf-8"))
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


@pytest.mark.parametrize(("flag", "name"), [("--markdown", "reference.md"), ("--schema", "recipe.schema.json")])
def test_the_reference_and_the_schema_are_current(cli, flag, name):
    is_current = cli("list", flag).out == (ROOT / "docs" / name).read_text(encoding="utf-8")
    assert is_current, f"docs/{name} is out of date. Run `make reference`."


def test_every_component_and_every_option_has_a_description():
    ours = [own for own in components() if own.is_ours]
    assert [own.name for own in ours if not own.paragraphs] == []
    assert [f"{own.name}.{option.name}" for own in ours for option in own.options if not option.description] == []


def test_every_export_is_listed_unless_no_slot_takes_it():
    packages = (info.name for info in pkgutil.iter_modules(recipe_components.__path__))
    modules = [importlib.import_module(f"recipe_components.{name}") for name in packages]
    family = recipe_components.diffusion.Family
    exported = {name: getattr(module, name) for module in modules for name in getattr(module, "__all__", ())}
    classes = {
        name for name, own in exported.items() if name[0].isupper() and family not in getattr(own, "__mro__", ())
    }
    tools = {
        "BuiltModel",
        "Completion",
        "GenerationSettings",
        "GPTModule",
        "Group",
        "LanguageModel",
        "Reply",
        "Request",
    }
    assert classes - {own.name for own in components()} == tools


def test_list_names_recipes_defaults_and_the_other_components(cli):
    shown = cli("list").out
    assert all(name in shown for name in ("llama_sft", "smoke/lora_swap", "recipe_components.swap.LayerSwap"))
    assert shown.index("torch.optim.AdamW") < shown.index("optim.Muon") < shown.index("lr_scheduler")


@pytest.mark.parametrize(
    ("name", "shown", "hidden"),
    [
        ("swap", "  prefetch: integer >= 0 (default: 2)\n      How many blocks are read ahead", "weights:"),
        (
            "callbacks.sample_text",
            "  prompts: list of (text or {text: text, image: path} or {row: mapping}) (required)",
            "tokenizer:",
        ),
        ("wandb", "  project: ", "output_dir:"),
        ("Muon", "  scalar_optimizer: lion or adamw (default: lion)\n      For all that is not", "params:"),
        ("Mixture", "  weights: mapping of number > 0\n", "recipe:"),
        ("validation_dataset_other", "  max_length: integer >= 2\n", "tokenizer:"),
        ("torch.optim.SGD", "  nesterov: boolean (default: false)", "params:"),
        ("precision", "auto or fp32 or bf16 or fp16 (default: auto)", "seed"),
        ("loggers", "loggers.console", "callbacks"),
        ("llama_sft", "  rank: 16", "dropout"),
    ],
)
def test_list_shows_options_and_no_offers(cli, name, shown, hidden):
    result = cli("list", name)
    assert shown in result.out and f"  {hidden}" not in result.out


def test_list_reads_a_component_in_a_file(cli):
    Path("bell.py").write_text('''
from recipe_engine import Callback

class Bell(Callback):
    """Rings.

    Args:
        times (int): How often,
            at most.
    """

    def __init__(self, model, times: int = 3, *, tune: list[str]): ...
''')
    assert cli("list", "bell.py:Bell").out.endswith(
        "Rings.\n\nName it as the `_target_` of `callbacks.<name>`.\n\nOptions\n"
        "  times: integer (default: 3)\n      How often, at most.\n  tune: list of text (required)\n"
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["swop"], "Did you mean swap?"),
        (["muon"], "Did you mean Muon?"),
        (["callbacks.sample_txt"], "Did you mean callbacks.sample_text?"),
        (["torch.optim.AdamV"], "Did you mean Adam"),
        (["absent.py:Bell"], "there is no file absent.py"),
        (["swap", "--schema"], "only one of"),
    ],
)
def test_a_wrong_name_is_refused_with_the_nearest(cli, words, cause):
    result = cli("list", *words)
    assert (result.status, result.out) == (2, "") and cause in result.err


def test_the_schema_accepts_every_bundled_recipe(validator):
    found = {
        path.name: list(validator.iter_errors(yaml.safe_load(path.read_text(encoding="utf-8")))) for path in RECIPES
    }
    assert len(found) > 20 and {name: errors[0].message for name, errors in found.items() if errors} == {}


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("seed: 1\nswap: {prefetch: '${seed}', memory: 3GiB, resident: [0], store: null}", True),
        ("swap: true\npeft: null\ncompile: false\ncallbacks: {export: null}", True),
        ("optimizer: {_target_: torch.optim.SGD, lr: 2e-4, nesterov: false}", True),
        ("optimizer: {_target_: recipe_components.optim.Muon, lr: 2e-4, betas: [0.9, 9e-1]}", True),
        ("validation_dataset_more: {path: [a.jsonl], max_length: 1_000}", True),
        ("param_groups: {late: {patterns: [norm], lr: 0.1}}", True),
        ("swop: true", False),
        ("swap: {prefech: 1}", False),
        ("swap: {prefetch: -1}", False),
        ("swap: {prefetch: many}", False),
        ("swap: {store: tape}", False),
        ("optimizer: {lrr: 1}", False),
        ("optimizer: {_target_: recipe_components.optim.Muon, amsgrad: true}", False),
        (
            "optimizer: {_target_: recipe_components.optim.StateOnHost, inner: {_target_: torch.optim.AdamW, l: 1}}",
            False,
        ),
        ("validation_dataset_more: {path: a.jsonl, max_lenght: 9}", False),
        ("callbacks: {sample_text: {prompts: [Hi], max_tokens: 9}}", False),
        ("callbacks: {mine: {_target_: recipe_components.callbacks.StopFile, pth: a}}", False),
        ("step_scheduler: {batch_size_ramp: {start: 1, increment: 1, sample: 9}}", False),
    ],
)
def test_the_schema_judges_as_the_checker_does(validator, text, is_valid):
    whole = {"model": {"config": "a-model"}, "dataset": {"path": "a.jsonl"}, "optimizer": {}} | yaml.safe_load(text)
    Path("my.yaml").write_text(yaml.safe_dump(whole).replace("'1_000'", "1_000"))
    try:
        is_accepted = bool(load_recipe("my.yaml"))
    except RecipeError:
        is_accepted = False
    assert validator.is_valid(whole) == is_accepted == is_valid


def test_under_a_base_the_schema_allows_the_options_of_any_component_that_fits(validator):
    def is_valid(**model):
        return validator.is_valid({"_base_": "pretrain_gpt", "model": model})

    assert is_valid(hidden_size=32) and not is_valid(hiden_size=32)
    assert not validator.is_valid({"model": {"hidden_size": 32}})


def test_new_puts_the_schema_where_the_copy_says_it_is_and_overwrites_none(cli, validator):
    assert cli("new", "llama_sft", "--to", "mine/a.yaml").status == 0
    opening, named = Path("mine/a.yaml").read_text().splitlines()[0].split("=")
    assert opening == "# yaml-language-server: $schema" and not Path(named).is_absolute()
    assert json.loads(Path("mine", named).read_text(encoding="utf-8")) == validator.schema
    Path("mine", named).write_text("mine")
    assert cli("new", "llama_sft", "--to", "mine").status == 0 and Path("mine", named).read_text() == "mine"
