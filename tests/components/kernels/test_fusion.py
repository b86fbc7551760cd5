"""The kernels that serve a GPU. On a CPU, their mathematics and their places in a model are checked uncompiled."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from recipe_components import trials
from recipe_components.doctor.kernels import declared_trials
from recipe_components.kernels import fusion, gated_mlp, rope
from recipe_components.lm import chunked_loss, softmax
from tests.helpers import ARCHITECTURES, assert_identical, assert_same_gradients, gradients_of, stock_loss

ONE_STEP = {"step_scheduler__max_steps": 1}
TRIALS = {own.name: own for own in declared_trials()}


@pytest.fixture
def called(monkeypatch):
    """Has a tiny model use the fused functions, on a CPU uncompiled. It holds the names of those that a run called."""
    names = set()

    def call(own, *arguments, usual=fusion.Fused.__call__):
        names.add(own.function.__name__)
        return own.function(*arguments) if arguments[0].is_cpu else usual(own, *arguments)

    monkeypatch.setattr(fusion, "FUSING_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(fusion, "FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(fusion.Fused, "__call__", call)
    monkeypatch.setattr(chunked_loss, "tiling_on", lambda device: chunked_loss.Tiling(rows=100, logits=259 * 30))
    trials.passes.cache_clear()
    yield names
    trials.passes.cache_clear()
    torch.compiler.reset()


@pytest.mark.parametrize(("architecture", "gate"), [("llama", "_swiglu"), ("qwen3", "_swiglu"), ("gemma2", "_geglu")])
def test_fused_layers_give_stock_transformers_gradients(train, saved_model, examples, called, architecture, gate):
    usual = modeling_llama.apply_rotary_pos_emb
    ours = train(architecture, **ONE_STEP)
    called.clear()  # The trials have called them too.
    train(architecture, **ONE_STEP)
    assert called >= {gate, "_rotated", "_fused_scores", "_fused_gradient"}
    assert modeling_llama.apply_rotary_pos_emb is usual
    model = AutoModelForCausalLM.from_pretrained(saved_model(architecture), attn_implementation="eager")
    stock_loss(model, examples[:4]).backward()
    assert_same_gradients(ours.gradients[0], gradients_of(model))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_with_fused_layers_recomputing_and_swapping_change_no_bit(train, called, device):
    settings = {"device": device, "precision": "bf16", "kernels__deterministic": True, "peft": {"rank": 4}}
    resident = train(**settings)
    assert_identical(train(**settings, activation_checkpointing__modules=["mlp"]).gradients, resident.gradients)
    assert_identical(train(**settings, swap__offload_activations=True).gradients, resident.gradients)


def test_watching_the_mlps_activations_changes_no_bit(train, called):
    watched = {"_target_": "recipe_components.diagnostics.ActivationStats", "modules": ["mlp"], "every": 1}
    train(**ONE_STEP)
    called.clear()
    ours = train(callbacks__activations=watched, **ONE_STEP)
    assert "_swiglu" in called and (ours.folder / "diagnostics/activations.jsonl").read_text()
    assert_identical(ours.gradients, train(**ONE_STEP).gradients)


def test_the_fused_loss_has_the_plain_ones_weights_z_loss_scale_and_cap(called, monkeypatch):
    head, hidden = torch.nn.Linear(8, 259), (5 * torch.randn(95, 8)).requires_grad_()
    targets, inputs = chunked_loss.Targets(torch.randint(259, (95,)), torch.rand(95), 0.1), [hidden, head.weight]
    ours = chunked_loss.losses_from_states(hidden, head, targets, softmax.LogitTransform(0.5, 3.0)).total
    expected = chunked_loss.losses_from_logits(3 * torch.tanh(head(hidden) * 0.5 / 3), targets).total
    torch.testing.assert_close(
        *([own, *torch.autograd.grad(own, inputs)] for own in (ours, expected)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tables", [1, 2])
def test_on_a_cpu_rope_gives_transformers_bits(dtype, tables):
    heads = [torch.randn(2, 7, count, 16, dtype=dtype).transpose(1, 2).requires_grad_() for count in (6, 2)]
    cos, sin = torch.randn(2, tables, 7, 16, dtype=dtype)
    arriving, usual = [torch.randn_like(own) for own in heads], modeling_llama.apply_rotary_pos_emb
    ours, expected = rope._apply(usual, *heads, cos, sin), usual(*heads, cos, sin)
    assert ours[0].grad_fn.name() != expected[0].grad_fn.name()
    torch.testing.assert_close(
        *([*own, *torch.autograd.grad(own, heads, arriving)] for own in (ours, expected)), rtol=0, atol=0
    )


class Clamped(modeling_llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))


def test_only_a_plain_gated_mlp_and_the_usual_rope_are_replaced():
    from transformers.models.cohere.modeling_cohere import CohereAttention

    def config(**settings):
        return AutoConfig.for_model("llama", **ARCHITECTURES["llama"] | settings, use_qk_norm=False)

    mlps = [modeling_llama.LlamaMLP(config(hidden_act=name)) for name in ("silu", "gelu_pytorch_tanh", "gelu", "relu")]
    assert [bool(gated_mlp.fused_mlp(own)) for own in (*mlps, Clamped(config()))] == [True, True, False, False, False]
    # Cohere rotates neighbouring dimensions together.
    assert rope.fused_rope(modeling_llama.LlamaAttention(config(), 0)) and not rope.fused_rope(
        CohereAttention(config(), 0)
    )


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        (lambda gate, up: gate.sigmoid() * up, "differs from the plain one"),
        (lambda gate, up: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_kernel_that_differs_or_fails_is_left_out_with_a_warning(train, called, monkeypatch, caplog, wrong, reason):
    monkeypatch.setitem(vars(gated_mlp.SWIGLU), "fast", wrong)
    assert_same_gradients(train(**ONE_STEP).gradients[0], train(kernels__lean_layers=False, **ONE_STEP).gradients[0])
    assert caplog.text.count("the fused SwiGLU is left out") == 1 and reason in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", TRIALS)
def test_every_kernel_passes_its_trial_on_cuda(name, dtype):
    trial, device = TRIALS[name], torch.device("cuda:0")
    if not trial.suits(device, dtype):
        pytest.skip("it is not meant for this device and type")
    assert trial.objection(device, dtype) is None
