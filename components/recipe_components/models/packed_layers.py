"""Frozen weights that are held as packed bytes, so that swap moves just those, and are unpacked for each use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from recipe_components.models.experts import can_run, expert_stacks, packed_stacks, take_over
from recipe_components.models.layers import bypassed_layers
from recipe_components.models.matmul import linear, product
from recipe_components.models.placement import place, value_of
from recipe_components.models.weights import Form
from recipe_components.storage.packed import Unpacks, unpacked
from recipe_components.storage.tensor_files import StoredTensor
from recipe_engine import RecipeError
from recipe_engine.mesh import arithmetic_dtype


def packable_weights(block: nn.Module, prefix: str) -> dict[str, nn.Parameter]:
    """Return, by name, the weights of a block's plain linear layers and of its fused experts."""
    bypassed = bypassed_layers(block, prefix)
    layers = {name: own for name, own in block.named_modules(prefix=prefix) if name not in bypassed}
    stacks = expert_stacks(block, prefix).items()
    linear: dict[str, Any] = {f"{name}.weight": own.weight for name, own in layers.items() if type(own) is nn.Linear}
    return linear | {name: own for name, own in stacks if own.ndim == 3 and can_run(layers[name.rpartition(".")[0]])}


def hold_packed(model: nn.Module, name: str, packing: Unpacks, packed: Tensor | StoredTensor) -> None:
    """Put packed bytes in the place of one of the `packable_weights`."""
    path, _, attribute = name.rpartition(".")
    if isinstance(owner := model.get_submodule(path), nn.Linear):
        return model.set_submodule(path, QuantizedLinear(path, owner, packing, packed))
    take_over(owner).packed[attribute] = Form(packing, tuple(getattr(owner, attribute).shape))
    setattr(owner, attribute, _parameter(packed))


def packed_forms(model: nn.Module) -> dict[Tensor, Form]:
    """Return the parameters that hold packed bytes, each with what it stands for."""
    return {getattr(module, name): form for module in model.modules() for name, form in _forms_in(module).items()}


def dequantized(parameter: Tensor, form: Form) -> Tensor:
    """Return the values in fp32, as the layer computes with them."""
    return unpacked(value_of(parameter), *form, torch.float32)


@contextmanager
def stacks_in_their_shapes(model: nn.Module) -> Iterator[None]:
    """Let packed experts show their true shape for a while, from which peft takes the shape of their adapter."""
    held = [(own, name, getattr(own, name)) for own in model.modules() for name in packed_stacks(own)]
    for module, name, parameter in held:
        shown = torch.zeros((), device=parameter.device).expand(packed_stacks(module)[name].shape)
        setattr(module, name, nn.Parameter(shown, requires_grad=False))
    try:
        yield
    finally:
        for module, name, parameter in held:
            setattr(module, name, parameter)


def _forms_in(module: nn.Module) -> dict[str, Form]:
    return {"weight": module.form} if isinstance(module, QuantizedLinear) else packed_stacks(module)


def _parameter(packed: Tensor | StoredTensor) -> nn.Parameter:
    if isinstance(packed, Tensor):
        return nn.Parameter(packed, requires_grad=False)
    parameter = nn.Parameter(torch.empty(packed.shape, dtype=torch.uint8, device="meta"), requires_grad=False)
    place(parameter, source=packed)
    return parameter


class QuantizedLinear(nn.Linear):
    """A linear layer whose `weight` is the packed bytes."""

    def __init__(self, name: str, original: nn.Linear, packing: Unpacks, packed: Tensor | StoredTensor) -> None:
        super().__init__(original.in_features, original.out_features, bias=False, device="meta")
        self.name, self.form = name, Form(packing, (self.out_features, self.in_features))
        self.weight, self.bias = _parameter(packed), original.bias

    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.is_floating_point():
            raise RecipeError(
                f"This model casts the inputs of {self.name} to the type of its weight, which is packed into bytes. "
                "Name such layers in quantization.exclude_modules."
            )
        dtype = arithmetic_dtype(inputs)
        output = _Product.apply(inputs.to(dtype), self.weight, self.form)
        return output if self.bias is None else output + self.bias.to(dtype)

    def dequantized(self) -> Tensor:
        return dequantized(self.weight, self.form)


class _Product(torch.autograd.Function):
    """The backward pass unpacks the weight again, so that none is kept whole."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, packed: Tensor, form: Form) -> Tensor:
        ctx.form = form
        ctx.save_for_backward(packed)
        return linear(inputs, unpacked(packed, *form, inputs.dtype))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (packed,) = ctx.saved_tensors
        return product(gradient, unpacked(packed, ctx.form.packing, ctx.form.shape, gradient.dtype)), None, None
