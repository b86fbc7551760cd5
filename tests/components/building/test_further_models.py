"""The `models` slot."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from recipe_components.building import BuiltModel
from recipe_components.models.placement import is_offloaded
from recipe_components.objectives import NextToken
from recipe_engine import Callback, OptionError, RecipeError, load_recipe
from tests.helpers import assert_identical

NAME = "pretrained_model_name_or_path"
TOKENS = torch.arange(3, 20)[None]


class Listens(Callback):
    def __init__(self, models):
        self.models = models

    def on_close(self, run):
        self.logits = {name: model(TOKENS.to(run.mesh.device)).logits.cpu() for name, model in self.models.items()}


def logits_of(ours):
    return next(own for own in ours.run.callbacks.members if isinstance(own, Listens)).logits


def test_each_is_loaded_frozen_with_its_own_transforms_and_changes_nothing(train, saved_model):
    adapter, folder = train("qwen3", peft=True).folder / "model", str(saved_model("qwen3"))
    models = {
        "plain": {NAME: folder},
        "swapped": {NAME: folder, "swap": {"prefetch": 0}},
        "quantized": {NAME: folder, "quantization": {"quant_type": "int8"}, "swap": True},
        "adapted": {NAME: folder, "peft": {"adapter_path": str(adapter)}},
    }
    dropout = {"model__config__attention_dropout": 0.1}
    ours, usual = train(models=models, callbacks__own={"_target_": Listens}, **dropout), train(**dropout)
    assert_identical(ours.weights, usual.weights)
    for name, model in ours.run.models.items():
        assert not model.training and not any(parameter.requires_grad for parameter in model.parameters())
        assert any(map(is_offloaded, model.parameters())) == ("swap" in models[name])
    assert not any(map(is_offloaded, ours.run.model.parameters())) and not BuiltModel.of(ours.run.model).adapter_configs
    logits, stock = logits_of(ours), AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(logits["plain"], stock(TOKENS).logits)
    assert torch.equal(logits["swapped"], logits["plain"])
    assert 0 < (logits["quantized"] - logits["plain"]).norm() < 0.05 * logits["plain"].norm()
    torch.testing.assert_close(logits["adapted"], PeftModel.from_pretrained(stock, adapter)(TOKENS).logits)
    assert ours.run.stateful.keys() == usual.run.stateful.keys()
    ours_size, usual_size = ((run.folder / "checkpoints/step_000003/model.safetensors").stat() for run in (ours, usual))
    assert ours_size.st_size == usual_size.st_size


def test_on_resume_its_swap_may_change_and_its_weights_may_not(train, saved_model, cli):
    def step(architecture, **more):
        teacher = {NAME: str(saved_model(architecture))} | more
        return train(output_dir="run", models__teacher=teacher, step_scheduler__max_steps_this_run=1)

    step("qwen3", swap={"prefetch": 0})
    assert load_recipe("run/recipe.yaml").models["teacher"].specs["swap"].options == {"prefetch": 0}
    assert step("qwen3").summary["step"] == 2
    with pytest.raises(RecipeError, match=rf"models\.teacher\.{NAME} was"):
        step("mistral")
    with pytest.raises(RecipeError, match=r"models\.teacher\.quantization was not set"):
        step("qwen3", quantization=True)
    assert cli("export", "run", "--to", "exported").status == 0


def test_a_plan_counts_it(cli, recipe, saved_model):
    def planned(*words):
        named = f"models.teacher.{NAME}={saved_model('qwen3')}"
        return json.loads(cli("plan", recipe, named, *words, "--json").out)["memory"]["parts"]["further models"]

    stock = AutoModelForCausalLM.from_pretrained(saved_model("qwen3"))
    assert planned() == 4 * stock.num_parameters()
    block = sum(parameter.nbytes for parameter in stock.model.layers[0].parameters())
    assert planned("models.teacher.swap.prefetch=1") == 2 * block + stock.model.norm.weight.nbytes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{a: {revison: x}}", "my.yaml:2: models.a.revison is not an option of CausalLM. Did you mean revision?"),
        ("{a: {}}", f"my.yaml:2: models.a needs {NAME}"),
        ("{a: {config: x, swap: {prefech: 1}}}", "my.yaml:2: models.a.swap.prefech is not an option of LayerSwap"),
        ("{a: {config: x, quantization: true, swap: {storage_dtype: fp8}}}", "models.a.quantization leaves swap."),
        ("{a.b: {config: x}}", "models.a.b is a name"),
        ("{a: some/model}", "models.a must be a mapping of options"),
        ("[a]", "models must be a mapping"),
    ],
)
def test_a_fault_is_refused_with_its_place(cli, text, message):
    Path("my.yaml").write_text(f"_base_: smoke/full\nmodels: {text}\n")
    result = cli("check", "my.yaml")
    assert result.status == 2 and message in result.err


def test_a_component_that_needs_one_says_so(train):
    with pytest.raises(RecipeError, match=r"callbacks\.own needs `models`, and the recipe has none"):
        train(callbacks__own={"_target_": Listens})


class NeedsTeacher(NextToken):
    @staticmethod
    def check_options(options, recipe):
        if "teacher" not in recipe.models:
            yield OptionError("", "needs models.teacher.")


def test_a_run_whose_objective_needs_one_is_exported_after_that_model_is_gone(train, cli, saved_model):
    shutil.copytree(saved_model("qwen3"), "teacher")
    train(output_dir="run", objective={"_target_": NeedsTeacher}, models__teacher={NAME: "teacher"})
    shutil.rmtree("teacher")
    assert cli("export", "run", "--to", "exported").status == 0
