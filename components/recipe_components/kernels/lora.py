"""A linear layer and its LoRA as one operation, which adds into the layer's results instead of making its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from recipe_components.models.blocks import has_hooks
from recipe_components.models.matmul import hollow_output, once_saved, product, sum_of_products, thin_product
from recipe_engine.mesh import arithmetic_dtype


def lean_lora(module: nn.Module) -> Callable[..., Tensor] | None:
    """A forward function for the module, if it is peft's LoRA on a bare linear layer."""
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    return partial(_forward, module, module.forward) if type(module.base_layer) is nn.Linear else None


def _forward(layer: Any, usual: Callable[..., Tensor], inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or not _is_plain(layer):
        return usual(inputs, *args, **kwargs)
    base, dropout, dtype = layer.base_layer, layer.lora_dropout["default"], arithmetic_dtype(inputs)
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    # As peft does, dropout is drawn on a copy in the adapter's type.
    dropped = dropout(inputs.to(down.dtype)).to(dtype) if layer.training and type(dropout) is nn.Dropout else None
    inputs, scaled = inputs.to(dtype), down * layer.scaling["default"]
    down, up = scaled.to(dtype), up.to(dtype)
    hollow, narrow = _LowRankUpdate.apply(inputs, dropped, base.weight, down, up)

    def output() -> Tensor:
        total = sum_of_products(
            (narrow, up.T), (inputs.reshape(len(narrow), inputs.shape[-1]), base.weight.to(dtype).T)
        )
        return total if base.bias is None else total.add_(base.bias)

    return once_saved(hollow, output)


def _is_plain(layer: Any) -> bool:
    """Check the layer at each call, because a callback may switch the adapter off or hook into one of its parts."""
    if layer.disable_adapters or layer.merged or layer.lora_variant or layer.active_adapters != ["default"]:
        return False
    base, down, up = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]
    is_base_trained = base.weight.requires_grad or (base.bias is not None and base.bias.requires_grad)
    return not (is_base_trained or up.bias is not None or any(map(has_hooks, (base, down, up))))


class _LowRankUpdate(torch.autograd.Function):
    """LoRA's first product, and the gradients of the whole layer, whose output the caller computes."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, dropped: Tensor | None, weight: Tensor, down: Tensor, up: Tensor
    ) -> tuple[Tensor, Tensor]:
        adapted = (inputs if dropped is None else dropped).reshape(-1, inputs.shape[-1])
        narrow = product(adapted, down.T)
        ctx.mark_non_differentiable(narrow)
        ctx.save_for_backward(adapted, narrow, weight, down, up)
        ctx.has_dropout, ctx.shape = dropped is not None, inputs.shape
        return hollow_output(inputs, len(up)), narrow

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
        adapted, narrow, weight, down, up = ctx.saved_tensors
        gradient = gradient.reshape(-1, len(up))
        to_narrow = product(gradient, up)
        to_up = thin_product(gradient, narrow) if ctx.needs_input_grad[4] else None
        to_down = thin_product(adapted, to_narrow).T if ctx.needs_input_grad[3] else None
        to_inputs = to_dropped = None
        if ctx.needs_input_grad[0]:
            to_inputs = product(gradient, weight.to(gradient.dtype))
            if ctx.has_dropout:
                to_dropped = (to_narrow @ down).view(ctx.shape)
            else:
                to_inputs.addmm_(to_narrow, down)
            to_inputs = to_inputs.view(ctx.shape)
        return to_inputs, to_dropped, None, to_down, to_up
