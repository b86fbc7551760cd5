"""Blocks that are read a matrix or an expert at a time, against resident runs and the stock library."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from recipe_components.storage.tensor_files import HostMemory, Joined, StoredTensor
from recipe_components.swap import parts
from recipe_components.swap.placeholders import Widened
from recipe_engine import RecipeError
from tests.helpers import about_the_cpu, assert_identical, swap_of

LORA = {"peft": {"rank": 4, "dropout": 0.1}}
BY_PARTS = {"swap__by_parts": True}
# A block has 3 MiB, nearly all of it in 12 experts.
WIDE = {"model_type": "mixtral", "vocab_size": 259, "hidden_size": 64, "intermediate_size": 336}
WIDE |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 12}


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"activation_checkpointing": True}),
        ("llama", {"precision": "bf16", "swap__store": "host"}),
        ("llama", {"peft": {"use_dora": True}}),
        ("llama", {"peft": None, "transforms__freeze": {"patterns": ["mlp"]}}),
        ("gpt2", {"kernels": None}),
        ("mixtral", {}),
        ("mixtral", {"peft": {"rank": 4, "target_modules": ["q_proj", "gate_up_proj", "down_proj"]}}),
        ("gpt_oss", {}),
        ("llama4_text", {}),
        ("lfm2", {}),
    ],
)
def test_by_parts_every_gradient_is_the_resident_one(train, saved_model, architecture, settings):
    shared = LORA | {key: own for key, own in settings.items() if not key.startswith("swap")}
    shared["model__pretrained_model_name_or_path"] = saved_model(architecture, torch.bfloat16)
    ours = train(**shared | settings | BY_PARTS)
    assert_identical(ours.gradients, train(**shared).gradients)
    assert swap_of(ours).plan.by_parts


def test_rounded_weights_are_the_same_by_parts(train):
    whole, by_parts = (train(**LORA, swap={"storage_dtype": "fp8", "by_parts": own}) for own in (False, True))
    assert_identical(by_parts.gradients, whole.gradients)


def test_only_one_expert_is_in_memory_and_no_copy_of_the_files_is_made(train, saved_model):
    ours = train("mixtral", peft={"target_modules": ["q_proj"]}, **BY_PARTS, swap__store="disk")
    swap, one_expert = swap_of(ours), 2 * 48 * 32 * 4
    assert len(swap.offloader.scratch.buffer) == one_expert and swap.window.nbytes < one_expert
    assert swap.store.end == 0 and ours.training[0]["swap/read_bytes"] > 4 * 12 * one_expert
    stock = AutoModelForCausalLM.from_pretrained(saved_model("mixtral"))
    for name in ("gate_up_proj", "down_proj"):
        own, expected = (model.model.layers[3].mlp.experts.get_parameter(name) for model in (ours.run.model, stock))
        assert isinstance(own, parts.Part) and torch.equal(own[5].clone().cpu(), expected[5])


def test_a_part_and_a_cast_weight_in_one_operation_do_not_share_the_scratch(train):
    ours = train(**LORA, **BY_PARTS, step_scheduler__max_steps=1)
    part = ours.run.model.model.layers[0].self_attn.q_proj.base_layer.weight
    ones = torch.ones(part.shape, dtype=torch.bfloat16, device=part.device)
    cast, expected = Widened(ones, part.dtype, None, swap_of(ours).offloader.scratch), part.clone() + 1
    assert torch.equal(cast + part, expected) and torch.equal(part + cast, expected)


def test_joined_tensors_read_as_their_concatenation_from_any_place():
    values = torch.arange(20.0)
    stored = StoredTensor(HostMemory(values), 0, torch.float32, (20,))
    joined = StoredTensor(Joined([stored.rows(15, 20), stored.rows(2, 3), stored.rows(6, 10)]), 0, torch.float32, (10,))
    expected = torch.cat([values[15:], values[2:3], values[6:10]])
    for start in range(10):
        for stop in range(start + 1, 11):
            assert torch.equal(joined.rows(start, stop).read(), expected[start:stop])


@pytest.fixture
def wide(monkeypatch):
    """Settings for a model with large blocks, in a process that counts as empty."""
    monkeypatch.setattr("recipe_components.swap.window.Window.nbytes", 0)
    for module in ("swap.budget", "planning.needs"):
        monkeypatch.setattr(f"recipe_components.{module}.bytes_in_use", lambda device: 0)
    for module in ("swap.budget", "planning.memory"):
        monkeypatch.setattr(f"recipe_components.{module}.RESERVE_BYTES", 0)
    return {"model": {"pretrained_model_name_or_path": None, "config": WIDE}, "peft": {"target_modules": ["q_proj"]}}


@about_the_cpu
@pytest.mark.parametrize("is_seen_at_once", [True, False])
def test_a_budget_goes_by_parts_only_if_a_whole_block_does_not_fit(train, wide, monkeypatch, is_seen_at_once):
    if not is_seen_at_once:
        monkeypatch.setattr("recipe_components.swap.layer_swap.has_room_to_measure", lambda *arguments: True)
    wide["step_scheduler__local_batch_size"] = 1
    resident, ample, tight = (train(**wide, swap=own) for own in (None, {"memory": "8MiB"}, {"memory": "3MiB"}))
    assert swap_of(tight).plan.by_parts and not swap_of(ample).plan.by_parts
    assert_identical(tight.gradients, resident.gradients)


@about_the_cpu
def test_a_plan_knows_that_a_budget_below_one_block_fits(cli, recipe, wide):
    words = [f"{key}={json.dumps(own)}" for key, own in wide.items()]
    plan = json.loads(
        cli("plan", recipe, *words, "step_scheduler.local_batch_size=1", "swap.memory=3MiB", "--json").out
    )
    assert plan["fits"] and plan["memory"]["parts"]["swapped weights"] < 2**19


@pytest.mark.parametrize("settings", [{}, LORA | {"quantization": True}], ids=["trained", "packed"])
def test_with_no_matrix_to_read_by_parts_the_run_says_so(train, caplog, settings):
    train(**settings, **BY_PARTS, step_scheduler__max_steps=1)
    assert "swap.by_parts has no effect" in caplog.text


@pytest.mark.parametrize("settings", [{"compile": True}, {"swap__resident_first": 1}])
def test_what_needs_whole_blocks_is_refused(train, settings):
    with pytest.raises(RecipeError, match=r"swap\.by_parts"):
        train(**LORA, **BY_PARTS, **settings)
