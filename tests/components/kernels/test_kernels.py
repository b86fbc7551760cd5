import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from recipe_components.kernels import kernels
from recipe_components.kernels.norm import lean_norm
from recipe_engine import Callback, RecipeError
from tests.helpers import about_the_cpu, assert_identical, gradients_of, stock_loss


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gemma2", "mistral", "gpt2", "mixtral"])
def test_lean_layers_give_stock_pefts_gradients(train, saved_model, examples, architecture):
    trained = train(architecture, peft={"rank": 4, "alpha": 6}).folder / "model"  # So that no part of it is zero.
    ours = train(architecture, peft__adapter_path=trained, step_scheduler__max_steps=1)
    base = AutoModelForCausalLM.from_pretrained(saved_model(architecture), attn_implementation="eager")
    model = PeftModel.from_pretrained(base, trained, is_trainable=True)
    stock_loss(model, examples[:4]).backward()
    torch.testing.assert_close(ours.gradients[0], gradients_of(model), rtol=1e-4, atol=1e-6)


def test_lean_layers_draw_pefts_dropout_and_call_none_of_its_parts(train, monkeypatch):
    calls, forward = [], torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda *args: calls.append(1) or forward(*args))
    lean = train(peft__dropout=0.3)
    assert not calls
    usual = train(peft__dropout=0.3, kernels=None)
    assert calls
    torch.testing.assert_close(lean.gradients, usual.gradients, rtol=1e-3, atol=1e-5)


class SilenceAdapters(Callback):
    def on_start(self, run):
        for name, module in run.model.named_modules():
            if name.endswith("lora_B.default"):
                module.register_forward_hook(lambda module, args, output: output * 0)


def test_a_hook_on_a_part_of_a_lora_layer_still_acts(train):
    ours = train(peft=True, callbacks__silence={"_target_": SilenceAdapters})
    assert not any(gradient.any() for gradient in ours.gradients[0].values())


class CenteredRMSNorm(LlamaRMSNorm):
    def forward(self, hidden):
        return super().forward(hidden - hidden.mean(-1, keepdim=True))


class OuterEpsilonRMSNorm(LlamaRMSNorm):
    def forward(self, hidden):
        return self.weight * hidden / (hidden.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


def test_only_a_true_rms_norm_is_replaced():
    kinds = LlamaRMSNorm, Gemma2RMSNorm, CenteredRMSNorm, OuterEpsilonRMSNorm
    assert [lean_norm(kind(64)) is not None for kind in kinds] == [True, True, False, False]


class NoteSettings(Callback):
    def after_step(self, run):
        run.settings = settings()


def settings():
    return torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.backends.cuda.matmul.allow_tf32


@about_the_cpu
def test_the_settings_hold_during_the_run_and_are_put_back(train, caplog):
    before = settings()
    chosen = {"num_threads": 3, "deterministic": True, "tf32": True}
    ours = train(kernels=chosen, callbacks__note={"_target_": NoteSettings}, step_scheduler__max_steps=1)
    assert (ours.run.settings, settings()) == ((3, True, True), before)
    assert "tf32 has no effect on cpu" in caplog.text


@pytest.mark.parametrize(("limit", "threads"), [("250000 100000", 3), ("max 100000", 64)])
def test_threads_stay_within_a_containers_quota(tmp_path, monkeypatch, limit, threads):
    (tmp_path / "cpu.max").write_text(limit)
    monkeypatch.setattr(kernels, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert kernels.threads_within_quota() == threads


@pytest.mark.parametrize(("options", "fused"), [({}, True), ({"foreach": True}, None), ({"fused": False}, False)])
def test_adam_is_fused_unless_the_recipe_chooses(train, options, fused):
    assert {group["fused"] for group in train(optimizer=options).run.optimizer.param_groups} == {fused}


class CountRuns(Callback):
    def on_start(self, run):
        runs = run.runs = {}
        for name, module in run.model.named_modules():
            if name.endswith(("up_proj", "q_proj")):
                module.register_forward_hook(lambda *_, name=name: runs.update({name: runs.get(name, 0) + 1}))


@pytest.mark.parametrize(
    ("options", "twice"),
    [
        ({"every": 3}, {"0.self_attn.q_proj", "0.mlp.up_proj", "3.self_attn.q_proj", "3.mlp.up_proj"}),
        ({"every": 2, "modules": ["mlp"]}, {"0.mlp.up_proj", "2.mlp.up_proj"}),
    ],
)
def test_selective_recomputation_runs_just_those_parts_again(train, options, twice):
    ours = train(activation_checkpointing=options, callbacks__count={"_target_": CountRuns})
    assert {name.removeprefix("model.layers.") for name, count in ours.run.runs.items() if count == 2 * 6} == twice
    assert_identical(ours.gradients, train().gradients)


@pytest.fixture
def graphs():
    """How many graphs have been compiled."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    yield lambda: torch._dynamo.utils.counters["stats"]["unique_graphs"]
    torch.compiler.reset()


def test_compiled_blocks_work_with_lora_swap_recomputation_and_changing_lengths(train, graphs):
    lora = {"peft__target_modules": ["v_proj", "down_proj"], "optimizer__eps": 1e-4}
    compiled = lora | {"compile__backend": "inductor" if shutil.which("g++") else "aot_eager"}
    resident = train(**compiled)
    # A block is four pieces, around attention. The first block's input needs no gradient, which makes three more.
    assert 0 < graphs() <= 7
    torch.testing.assert_close(resident.gradients, train(**lora).gradients, rtol=1e-3, atol=1e-6)
    for recompute in (False, True):
        swapped = train(**compiled, swap__prefetch=0, activation_checkpointing=recompute)
        assert_identical(swapped.gradients, resident.gradients)


def test_an_unknown_backend_is_refused(train):
    with pytest.raises(RecipeError, match="Did you mean inductor"):
        train(compile__backend="inductr")


@about_the_cpu
@pytest.mark.parametrize(
    ("overrides", "policy"),
    [
        ({}, "keep"),
        ({"kernels__keep_freed_memory": False}, "return"),
        ({"activation_checkpointing": True}, "return"),
        ({"swap__offload_activations": True}, "return"),
        ({"quantization": True, "peft": True}, "return"),
        ({"activation_checkpointing": True, "kernels__keep_freed_memory": True}, "keep"),
    ],
)
def test_freed_memory_is_handed_back_where_its_holes_would_undo_a_saving(train, monkeypatch, overrides, policy):
    monkeypatch.setattr(kernels, "treat_freed_memory", (chosen := []).append)
    train(step_scheduler__max_steps=1, **overrides)
    assert chosen[-2:] == [policy, "usual"]
