"""Lets a trained fp32 weight work beside a frozen 16-bit one, in the few operations that autocast leaves alone.

Arithmetic promotes its operands, and autocast casts those of a matmul or a convolution. What remains are norms, and
writes into a tensor of another type. Their operands are cast for the length of a call, so no weight grows.
"""

from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_NORMS = (F.layer_norm, F.group_norm, F.batch_norm, torch.layer_norm, torch.group_norm)
_WRITES = (Tensor.index_add_, Tensor.masked_scatter, Tensor.__setitem__)
_LOWEST = torch.finfo(torch.float32).min


def allow_mixed_types(model: nn.Module) -> None:
    """Have the modules with such operations cast their operands. A call that works without it gives the same bits."""
    for module in model.modules():
        if (type(module).__name__ in _IN_OWN_CODE or _is_norm(module)) and "forward" not in vars(module):
            # As a method, because torch.compile would compile each block anew for a `partial`.
            module.forward = MethodType(forward, module)


def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    # The mode costs the host some time in every operation, so it is on only where it may be needed.
    if not _IN_OWN_CODE.get(type(module).__name__, _differs_from_input)(module, [*args, *kwargs.values()]):
        return type(module).forward(module, *args, **kwargs)
    with _Casting():
        return type(module).forward(module, *args, **kwargs)


def _is_norm(module: nn.Module) -> bool:
    """An RMS norm multiplies by its weight, which promotes."""
    names = " ".join(kind.__name__ for kind in type(module).__mro__)
    return "Norm" in names and "RMS" not in names and bool(list(module.parameters(recurse=False)))


def _differ(values: Iterable[Any]) -> bool:
    return len({item.dtype for item in values if isinstance(item, Tensor) and item.is_floating_point()}) > 1


def _differs_from_input(module: nn.Module, inputs: Iterable[Any]) -> bool:
    return _differ([*inputs, *module.parameters(recurse=False), *module.buffers(recurse=False)])


def _has_fp32_bias(module: nn.Module, inputs: Iterable[Any]) -> bool:
    """The first DeBERTa adds a bias to its queries itself, which makes them wider than their scores."""
    return any(own.dtype is torch.float32 for own in module.parameters(recurse=False))


def _tower_differs_from_embedding(module: Any, inputs: Iterable[Any]) -> bool:
    return _differ([next(module.parameters()), *module.get_input_embeddings().parameters()])


# Each of these takes one tensor's type for another's. The function tells from a call's inputs whether they may differ.
_IN_OWN_CODE: dict[str, Callable[[Any, Iterable[Any]], bool]] = {
    **dict.fromkeys(("DbrxExperts", "DogeAttention", "XmodOutput"), lambda module, inputs: True),
    "DisentangledSelfAttention": _has_fp32_bias,
    "SmolVLMModel": _tower_differs_from_embedding,
}


class _Casting(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _NORMS and _differ([*args, *kwargs.values()]):
            return _norm_with_fp32_weights(func, *args, **kwargs)
        if func in _WRITES and _differ([args[0], args[-1]]):
            return func(*args[:-1], args[-1].to(args[0].dtype), **kwargs)
        if func is Tensor.masked_fill and isinstance(args[-1], float) and args[-1] == _LOWEST:
            return args[0].masked_fill(args[1], torch.finfo(args[0].dtype).min)
        return func(*args, **kwargs)


def _norm_with_fp32_weights(func: Any, inputs: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """A norm's kernel takes fp32 weights with an input of any type."""
    wide = [_widened(item) for item in args]
    output = func(inputs, *wide, **{key: _widened(item) for key, item in kwargs.items()})
    if func is F.batch_norm and args[0] is not wide[0]:  # It has updated the copies of its running statistics.
        args[0].copy_(wide[0])
        args[1].copy_(wide[1])
    return output


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value
