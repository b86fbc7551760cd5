"""One builder for every purpose, checks by trait, and factory functions as targets."""

from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from recipe_components.adapters import LoRA
from recipe_components.building import BuiltModel, build_model
from recipe_components.swap import LayerSwap
from recipe_engine import Purpose, RecipeError, Stage, Transform, load_recipe
from tests.helpers import assert_identical

LORA = {"_target_": "recipe_components.adapters.LoRA", "rank": 2}


class Notes(Transform):
    stage = Stage.ADAPT
    purposes = (Purpose.TRAIN, Purpose.INFER)

    def apply(self, model):
        return model


def own_swap(mesh, recipe, weights, output_dir):
    return LayerSwap(mesh, recipe, weights, output_dir, prefetch=0)


def own_lora(recipe, seed, mesh):
    return LoRA(recipe, seed, mesh, rank=2)


def annotated_lora(recipe, seed, mesh) -> LoRA:
    return own_lora(recipe, seed, mesh)


def own_optimizer(params, lr: float) -> torch.optim.AdamW:
    return torch.optim.AdamW(params, lr=lr, fused=True)


def own_whole_optimizer(params, lr: float):
    return torch.optim.LBFGS(params, lr=lr)


@pytest.mark.parametrize(
    ("purpose", "paths"),
    [
        (Purpose.TRAIN, {"peft", "transforms.own", "distributed", "activation_checkpointing", "kernels", "swap"}),
        (Purpose.INFER, {"peft", "transforms.own", "swap"}),
        (Purpose.EXPORT, {"peft"}),
        (Purpose.MEASURE, {"peft", "distributed", "activation_checkpointing", "kernels", "swap"}),
    ],
)
def test_a_transform_is_applied_for_the_purposes_that_it_serves(recipe, saved_model, purpose, paths):
    settings = {"peft": True, "swap": True, "activation_checkpointing": True, "transforms.own._target_": Notes}
    with build_model(load_recipe(recipe, settings), purpose) as built:
        assert set(built.transforms) == paths and BuiltModel.of(built.module) is built
        assert built.source.name == (None if purpose is Purpose.MEASURE else str(saved_model()))


@pytest.mark.parametrize("swap", [None, True])
def test_named_weights_are_the_bases_or_those_of_pefts_own_merge(train, saved_model, swap):
    ours = train("qwen3", peft=True, swap=swap)
    base = AutoModelForCausalLM.from_pretrained(saved_model("qwen3"))

    def read(merge):
        weights = BuiltModel.of(ours.run.model).named_weights(merge)
        return {name: own.cpu() if torch.is_tensor(own) else own.read() for name, own in weights.items()}

    assert_identical(read(merge=False), dict(base.state_dict()))
    merged = PeftModel.from_pretrained(base, ours.folder / "model").merge_and_unload()
    torch.testing.assert_close(read(merge=True), dict(merged.state_dict()))


@pytest.mark.parametrize("slot", ["peft", "transforms.lora"])
@pytest.mark.parametrize("target", [LoRA, annotated_lora])
def test_qat_with_an_adapter_is_refused_by_check_whichever_slot_holds_it(recipe, slot, target):
    with pytest.raises(RecipeError, match=f"qat cannot be used with {slot}: it would not round the adapter"):
        load_recipe(recipe, {"qat": True, f"{slot}._target_": target})


def test_what_a_factory_with_no_annotation_makes_is_checked_once_it_is_built(train):
    with pytest.raises(RecipeError, match=r"qat cannot be used with transforms\.lora"):
        train(qat__group_size=16, transforms__lora={"_target_": own_lora})
    with pytest.raises(RecipeError, match="swap trains swapped weights one at a time"):
        train(swap=True, optimizer={"_target_": own_whole_optimizer})


def test_qlora_takes_its_adapter_from_any_slot(train):
    usual = train(quantization=True, peft=LORA)
    assert_identical(train(quantization=True, transforms__lora=LORA).weights, usual.weights)


@pytest.mark.parametrize("slot", ["swap", "transforms.own"])
def test_factory_functions_train_export_generate_and_are_planned(train, cli, slot):
    ours = train(output_dir="run", optimizer={"_target_": own_optimizer}, **{slot: {"_target_": own_swap}})
    assert_identical(ours.weights, train().weights)
    assert ours.training[0]["swap/read_bytes"] > 0
    assert cli("export", "run", "--to", "exported").status == cli("plan", "run/recipe.yaml").status == 0
    assert_identical(load_file("exported/model.safetensors"), load_file(Path("run/model/model.safetensors")))
    assert cli("generate", "run", "--step", 3, "--prompt", "Hi", "--max-new-tokens", 2).status == 0
