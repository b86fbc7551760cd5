import pytest
import torch

from recipe_components.execution.ordered_backward import backward_together
from tests.helpers import assert_identical


class GivesNone(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight):
        return inputs.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def loss_of(inputs, weights, number):
    """Its weights are used twice, or left out, or get the very tensor that another gets, or get None at the last."""
    states = GivesNone.apply(inputs @ weights["tied"], weights["late"]) + (weights["left"] + weights["right"])
    states = (states * weights["some"]).tanh() if number % 2 else states
    return ((states * weights["late"]) @ weights["tied"].T).square().sum()


@pytest.mark.parametrize("groups", [[[0, 1, 2, 3, 4, 5]], [[0, 1], [2], [3, 4, 5]]], ids=str)
@pytest.mark.parametrize("built", [list, reversed])
def test_one_backward_pass_gives_the_bits_of_a_plain_loop_in_whatever_order_the_graphs_were_built(groups, built):
    torch.manual_seed(0)
    weights = {name: torch.randn(16, 16, requires_grad=True) for name in ("tied", "left", "right", "some", "late")}
    inputs = torch.randn(6, 16, 16)
    for number in range(6):
        loss_of(inputs[number], weights, number).backward()
    expected, arrivals = {name: weight.grad for name, weight in weights.items()}, []
    for weight in weights.values():
        weight.grad = None
    weights["tied"].register_post_accumulate_grad_hook(arrivals.append)
    for group in groups:
        losses = {number: loss_of(inputs[number], weights, number) for number in built(group)}
        backward_together([losses[number] for number in group])
    assert_identical({name: weight.grad for name, weight in weights.items()}, expected)
    assert len(arrivals) == len(groups)
