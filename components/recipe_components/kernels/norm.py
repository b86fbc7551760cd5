"""RMS norm as one operation, in place of the chain of seven that transformers' models spell out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe_components.kernels.fusion import Fused, can_fuse, is_worth_fusing
from recipe_components.models.blocks import has_hooks
from recipe_components.trials import Trial, drawn, passes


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
    # Architectures differ in the type that they return for mixed ones.
    if args or kwargs or inputs.dtype is not weight.dtype:
        return usual(inputs, *args, **kwargs)
    if inputs.is_cpu and inputs.dtype is torch.float32:
        return _RMSNorm.apply(inputs, weight + offset if offset else weight, epsilon)
    if offset and inputs.dtype is not torch.float32:  # In 16 bits, 1 + weight would be rounded.
        if is_worth_fusing(inputs, OFFSET_NORM):
            return _fused_offset_norm(inputs.flatten(0, -2), weight, epsilon).view(inputs.shape)
    elif passes(RMS_NORM, inputs.device, inputs.dtype):
        return _torchs_norm(inputs, weight + offset if offset else weight, epsilon)
    return usual(inputs)


def _torchs_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    with torch.autocast(inputs.device.type, enabled=False):
        return F.rms_norm(inputs, weight.shape, weight, epsilon)


def _plain_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = inputs.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight).to(inputs.dtype)


def _offset_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _plain_norm(inputs, 1 + weight.float(), epsilon)


def _trial_inputs(device: torch.device, dtype: torch.dtype, trains_weight: bool = True) -> list[Any]:
    inputs, weight = drawn([(600, 2048), (2048,)], device, dtype)
    return [inputs.requires_grad_(), weight.requires_grad_(trains_weight), 1e-6]


_fused_offset_norm = Fused(_offset_norm)
RMS_NORM = Trial("torch's RMS norm", _torchs_norm, _plain_norm, _trial_inputs, lambda device, _: device.type != "cpu")
# Trained weights are in fp32, so one in 16 bits is mostly frozen.
OFFSET_NORM = Trial(
    "the fused RMS norm", _fused_offset_norm, _offset_norm, partial(_trial_inputs, trains_weight=False), can_fuse
)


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
