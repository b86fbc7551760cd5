"""MLPs in tiles, against stock transformers and against runs that take each row whole."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from recipe_components.kernels import Kernels, mlp_tiles
from recipe_engine import Callback
from tests.helpers import (
    about_the_cpu,
    assert_identical,
    assert_same_gradients,
    gradients_of,
    saved_as_by_the_first_release,
    stock_loss,
)

DROPOUT = {"peft": {"rank": 4, "dropout": 0.1}}


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr("recipe_components.kernels.kernels.TILE_TOKENS", dict.fromkeys(mlp_tiles.TILE_TOKENS, 20))


class Widest(Callback):
    """Notes the most tokens that an MLP's activation gets at once, without a hook."""

    def before_step(self, run):
        activation, Widest.tokens = run.model.model.layers[0].mlp.act_fn, 0

        def forward(values):
            Widest.tokens = max(Widest.tokens, values.shape[:-1].numel())
            return type(activation).forward(activation, values)

        activation.forward = forward


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "phi", "deepseek_v3"])
def test_tiles_give_the_gradients_of_stock_transformers(train, saved_model, examples, small_tiles, architecture):
    stock = AutoModelForCausalLM.from_pretrained(saved_model(architecture), attn_implementation="eager")
    stock_loss(stock, examples[:4]).backward()
    ours = train(architecture, step_scheduler__max_steps=1)
    assert_same_gradients(ours.gradients[0], gradients_of(stock))
    assert next(own for own in ours.run.callbacks.members if isinstance(own, Kernels)).tiles.has_seen_long_row


@about_the_cpu
def test_no_activation_is_wider_than_a_tile(train, small_tiles):
    train(callbacks__widest={"_target_": Widest})
    assert 10 < Widest.tokens <= 20


@pytest.mark.parametrize("settings", [DROPOUT, {}], ids=["lora", "full"])
def test_swap_a_budget_and_recomputation_change_no_bit(train, small_tiles, settings):
    resident = train(**settings)
    for other in (
        {"swap": {"memory": "64GiB", "offload_activations": True}},
        {"swap": {"prefetch": 0}},
        {"activation_checkpointing": {"modules": ["mlp"]}},
    ):
        assert_identical(train(**settings, **other).gradients, resident.gradients)


def test_under_a_budget_an_mlp_keeps_nothing_wide_for_the_backward_pass(train, small_tiles):
    def widths(**settings):
        mlp, found = train(**settings, step_scheduler__max_steps=1).run.model.model.layers[3].mlp, set()
        states = torch.ones(1, 50, 32, requires_grad=True, device=mlp.down_proj.weight.device)
        with torch.autograd.graph.saved_tensors_hooks(lambda own: found.add(own.shape[-1:]), lambda own: own):
            mlp(states)
        return found

    assert (48,) in widths() and (48,) not in widths(swap__memory="64GiB")


class Hooks(Callback):
    def before_step(self, run):
        Hooks.calls = []
        run.model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *call: Hooks.calls.append(1))


def test_a_hook_inside_an_mlp_gets_each_row_whole(train, small_tiles):
    train(callbacks__hooks={"_target_": Hooks}, step_scheduler__max_steps=1)
    assert len(Hooks.calls) == 2


def test_a_run_from_before_tiles_goes_on_without_them_and_a_later_one_with_them(train, request):
    whole = train(**DROPOUT)
    with saved_as_by_the_first_release():
        train(**DROPOUT, output_dir="old", step_scheduler__max_steps_this_run=1)
    request.getfixturevalue("small_tiles")
    for folder in ("old", "new"):
        train(**DROPOUT, output_dir=folder, step_scheduler__max_steps_this_run=1)
    assert_identical(train(**DROPOUT, output_dir="old").weights, whole.weights)
    assert_identical(train(**DROPOUT, output_dir="new").weights, train(**DROPOUT).weights)
