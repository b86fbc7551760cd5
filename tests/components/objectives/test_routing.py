"""Mixtures of experts in one process, against transformers' own routers and balancing loss."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from recipe_engine import RecipeError
from tests.helpers import gradients_of, stock_loss


@pytest.mark.parametrize(
    "settings",
    [
        {"objective__aux_loss_coef": 0.5, "activation_checkpointing": True},
        {"objective__aux_loss_coef": 0.5, "dataloader__collate_fn": "tests.parts.pad_batch"},
        {"model__config": {"output_router_logits": True, "router_aux_loss_coef": 0.5}, "swap": True},
    ],
)
def test_the_auxiliary_loss_is_the_stock_one_of_each_example_and_layer(train, saved_model, examples, settings):
    ours = train("mixtral", step_scheduler__max_steps=1, **settings)
    model = AutoModelForCausalLM.from_pretrained(saved_model("mixtral"))
    taught = [int((labels != -100).sum()) for _, labels in examples[:4]]
    balance = 0
    for (input_ids, _), count in zip(examples, taught, strict=False):
        layers = model(input_ids, output_router_logits=True).router_logits
        balance += count / sum(taught) * sum(load_balancing_loss_func((logits,), 12, 2) for logits in layers) / 4
    loss = stock_loss(model, examples[:4]) + 0.5 * balance
    loss.backward()
    assert (ours.training[0]["moe/aux_loss"], ours.training[0]["loss"]) == pytest.approx((balance.item(), loss.item()))
    torch.testing.assert_close(ours.gradients[0], gradients_of(model), rtol=1e-4, atol=1e-6)


def test_a_routers_bias_moves_against_its_load_which_is_logged(train, saved_model, examples):
    ours = train("deepseek_v3", step_scheduler__max_steps=1, activation_checkpointing=True)
    model = AutoModelForCausalLM.from_pretrained(saved_model("deepseek_v3"))
    loads = torch.zeros(3, 8)
    for load, layer in zip(loads, model.model.layers[1:], strict=True):
        layer.mlp.experts.register_forward_pre_hook(
            lambda _, args, load=load: load.add_(args[1].flatten().bincount(minlength=8)).sum().item() and None
        )
    for input_ids, _ in examples[:4]:
        model(input_ids)
    trained = AutoModelForCausalLM.from_pretrained(ours.folder / "model")
    biases = torch.stack([layer.mlp.gate.e_score_correction_bias for layer in trained.model.layers[1:]])
    torch.testing.assert_close(biases, 1e-3 * (loads.mean() - loads).sign())
    assert ours.training[0]["moe/max_load"] == pytest.approx(float(loads.max() / loads.mean()))
    assert not any(key.startswith("num_routed") for key in ours.training[0])


def test_a_coefficient_for_a_model_without_experts_is_refused(train):
    with pytest.raises(RecipeError, match=r"objective\.aux_loss_coef needs routers"):
        train(objective__aux_loss_coef=0.01)
