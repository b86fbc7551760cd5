"""RMS norm as one operation, in place of the chain of seven that transformers' models spell out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe_components.models.blocks import has_hooks


def lean_norm(module: nn.Module) -> Callable[..., Tensor] | None:
    """A forward function for the module, if it gives the same as an RMS norm on a trial input."""
    epsilon = vars(module).get("variance_epsilon", vars(module).get("eps"))
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    if "RMSNorm" not in type(module).__name__ or type(epsilon) is not float or has_hooks(module):
        return None
    if list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or list(module.buffers()):
        return None
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(shapes["weight"], generator=generator)
    # One row is so small that epsilon matters.
    inputs = (torch.randn(1, 2, len(weight), generator=generator) + 1) * torch.tensor([[1.0], [epsilon**0.5]])
    try:
        with torch.no_grad():
            expected = torch.func.functional_call(module, {"weight": weight}, inputs)
    except Exception:  # It takes other arguments or shapes, so it is another kind of layer.
        return None
    for offset in (0, 1):  # Gemma's weights are added to one.
        ours = F.rms_norm(inputs, weight.shape, weight + offset, epsilon)
        if isinstance(expected, Tensor) and expected.shape == ours.shape and torch.allclose(ours, expected, atol=1e-6):
            return partial(_forward, module, module.forward, offset, epsilon)
    return None


def _forward(
    module: Any,
    usual: Callable[..., Tensor],
    offset: int,
    epsilon: float,
    inputs: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if inputs is None:
        return usual(**kwargs)
    weight = module.weight
    # Architectures differ in the type that they return for mixed ones, and in 16 bits 1 + weight would be rounded.
    is_plain = inputs.dtype is weight.dtype and (inputs.dtype is torch.float32 or (inputs.is_cuda and not offset))
    if args or kwargs or not is_plain:
        return usual(inputs, *args, **kwargs)
    weight = weight + offset if offset else weight
    if inputs.is_cpu:
        return _RMSNorm.apply(inputs, weight, epsilon)
    with torch.autocast(inputs.device.type, enabled=False):
        return F.rms_norm(inputs, weight.shape, weight, epsilon)


class _RMSNorm(torch.autograd.Function):
    """torch has no fused kernel for it on a CPU."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        inputs = inputs.contiguous()
        length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        factor = length.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, factor)
        return (inputs * factor).mul_(weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, factor = ctx.saved_tensors
        gradient, wanted = gradient.contiguous(), [True, ctx.needs_input_grad[1], False]
        # Layer norm's fused kernel with a mean of zero differs by one term, for the mean's own gradient.
        to_inputs, to_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, weight.shape, torch.zeros_like(factor), factor, weight, None, wanted
        )
        return to_inputs.add_((gradient @ weight)[..., None] * factor / len(weight)), to_weight, None
