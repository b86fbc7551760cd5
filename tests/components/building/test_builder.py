"""One builder for every purpose, checks by trait, and factory functions as targets."""

import sys
from contextlib import ExitStack
from inspect import Parameter, Signature
from pathlib import Path
from types import ModuleType

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from recipe_components.adapters import LoRA
from recipe_components.building import BuiltModel, build_model
from recipe_components.checkpoint.stored_run import StoredRun
from recipe_components.generation.loading import RunModels
from recipe_components.models import CausalLM
from recipe_components.objectives import NextToken
from recipe_components.swap import LayerSwap
from recipe_engine import Purpose, RecipeError, Stage, Transform, load_recipe
from recipe_engine.mesh import choose_mesh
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


def narrow_model(path: str):
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)


def test_an_export_does_not_round_the_trained_weights_of_a_model_that_starts_in_16_bits(train, cli, saved_model):
    model = {"_target_": narrow_model, "pretrained_model_name_or_path": None, "path": str(saved_model())}
    ours = train(model=model, output_dir="run")
    assert cli("export", "run", "--to", "exported").status == 0
    assert_identical(load_file("exported/model.safetensors"), ours.weights)


class Gate(Transform):
    """It adds a trained parameter, and leaves the base's alone."""

    stage = Stage.ADAPT
    touches_weights = False

    def apply(self, model):
        model.model.norm.gate = torch.nn.Parameter(torch.zeros(32))
        model.model.norm.register_forward_hook(lambda norm, args, output: output + norm.gate)
        return model


class Narrowed(CausalLM):
    def __init__(self, mesh, seed, pretrained_model_name_or_path: str):
        super().__init__(mesh, seed, pretrained_model_name_or_path)


@pytest.mark.parametrize(
    "own", [{"transforms.gate._target_": Gate}, {"model._target_": Narrowed}], ids=["gate", "subclass"]
)
def test_a_runs_result_is_loaded_whole_from_any_folder(train, own):
    ours = train(**own)
    with ExitStack() as stack:
        stored = StoredRun(ours.folder.rename("a ${name}"))
        model = RunModels(stored, choose_mesh("cpu", "fp32"), stack).trained(None)
        assert_identical({name: weight.detach() for name, weight in model.named_parameters()}, ours.weights)


class AddsLayer(Notes):
    def __init__(self, stage: str):
        self.stage = Stage[stage]

    def apply(self, model):
        norm = model.model.norm
        norm.extra = torch.nn.Linear(32, 32)
        norm.register_forward_hook(lambda norm, args, output: norm.extra(output))
        return model


@pytest.mark.parametrize(("stage", "saved"), [("ADAPT", None), ("QUANTIZE", ["extra"])])
def test_a_layer_that_is_trained_beside_an_adapter_is_saved_with_it_or_warned_of(train, caplog, stage, saved):
    peft = {"target_modules": ["q_proj"], "modules_to_save": saved}
    ours = train(peft=peft, transforms__own={"_target_": AddsLayer, "stage": stage})
    is_saved = any("extra" in name for name in load_file(ours.folder / "model/adapter_model.safetensors"))
    assert is_saved == bool(saved) and any("extra" in name for name in ours.weights)
    assert ("only the adapter: model.norm.extra.weight" in caplog.text) != is_saved


class ReturnsNothing(Notes):
    def apply(self, model):
        pass


class Unsummed(NextToken):
    def loss(self, output, target):
        return output.cross_entropy, {}


class WithoutSums(NextToken):
    def loss(self, output, target):
        return output.total


@pytest.mark.parametrize(
    ("slot", "target", "message"),
    [
        ("transforms.own", ReturnsNothing, "transforms.own must return the model from `apply`"),
        ("objective", Unsummed, "Unsummed.loss must return the loss summed to one number"),
        ("objective", WithoutSums, "WithoutSums.loss must return the loss summed to one number, and a dict"),
    ],
)
def test_a_newcomers_slip_is_named(train, slot, target, message):
    with pytest.raises(RecipeError, match=message):
        train(**{slot: {"_target_": target}})


def factory_of(spec):
    """A function with the target's options that says nothing of what it returns."""

    def make(**arguments):
        return spec.target(**arguments)

    make.__signature__ = Signature(
        [
            Parameter(name, Parameter.KEYWORD_ONLY, default=option.default, annotation=option.annotation)
            for name, option in spec.signature.options.items()
        ]
    )
    return make


def test_a_factory_works_as_the_target_of_every_slot_that_a_run_has(train, cli, recipe, monkeypatch):
    settings = {
        **{slot: {} for slot in ("peft", "swap", "activation_checkpointing", "lr_scheduler", "clip_grad_norm")},
        "validation_dataset.path": recipe.with_name("rows.jsonl"),
        "optimizer.fused": True,
    }
    factories, named = ModuleType("factories"), {}
    monkeypatch.setitem(sys.modules, "factories", factories)
    for number, (path, spec) in enumerate(load_recipe(recipe, settings).specs.items()):
        setattr(factories, f"make_{number}", factory_of(spec))
        named[f"{path}._target_"] = f"factories.make_{number}"
    assert_identical(train(output_dir="run", **settings, **named).weights, train(**settings).weights)
    assert cli("export", "run", "--to", "exported").status == cli("plan", "run/recipe.yaml").status == 0
    assert cli("generate", "run", "--prompt", "Hi", "--max-new-tokens", 2).status == 0
