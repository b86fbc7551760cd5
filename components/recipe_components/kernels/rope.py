"""RoPE in fewer passes than the ten that transformers' models spell out. On a GPU, queries and keys take one each."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from recipe_components.kernels.fusion import Fused, can_fuse, is_worth_fusing
from recipe_components.trials import Trial, drawn

_NAME = "apply_rotary_pos_emb"


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate (tokens, heads, 2, half of the width) by tables of (tokens, 1, 2, half of the width)."""
    sign = torch.arange(2, device=heads.device)[:, None] * 2 - 1
    return (heads * cos + heads.flip(2) * sign * sin).to(heads.dtype)


def _plain(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def rotated(heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return rotated(query), rotated(key)


_fused_rotated = Fused(_rotated)


def _fused(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Take (batch, heads, tokens, width). Batch and tokens become one dimension, so that one kernel serves all."""
    batch, _, tokens, width = query.shape
    cos, sin = (table.expand(batch, -1, -1).reshape(batch * tokens, 1, 2, width // 2) for table in (cos, sin))
    by_token = (heads.transpose(1, 2).reshape(batch * tokens, -1, 2, width // 2) for heads in (query, key))
    return tuple(_fused_rotated(heads, cos, sin).view(batch, tokens, -1, width).transpose(1, 2) for heads in by_token)


def _trial_inputs(device: torch.device, dtype: torch.dtype, tokens: int = 1000) -> list[Tensor]:
    query, key, cos, sin = drawn([(1, tokens, 12, 128), (1, tokens, 3, 128), *[(1, tokens, 128)] * 2], device, dtype)
    return [query.transpose(1, 2).requires_grad_(), key.transpose(1, 2).requires_grad_(), cos, sin]


ROPE = Trial("the fused RoPE", _fused, _plain, _trial_inputs, can_fuse)


class _Rotation(torch.autograd.Function):
    """Gives the usual bits. The usual backward pass pads each half's gradient with zeros, and then adds them up."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, signed_sin)
        result = torch.empty_like(heads)
        for half, other, sin in zip(
            result.chunk(2, -1), heads.chunk(2, -1)[::-1], signed_sin.chunk(2, -1), strict=True
        ):
            torch.mul(other, sin, out=half)
        return result.add_(heads * cos)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, signed_sin = ctx.saved_tensors
        return _Rotation.apply(gradient, cos, signed_sin.roll(cos.shape[-1] // 2, -1)), None, None


def _lean(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    first, second = sin[:, None].chunk(2, -1)
    signed_sin = torch.cat([-first, second], -1)
    return tuple(_Rotation.apply(heads, cos[:, None], signed_sin) for heads in (query, key))


def fused_rope(module: nn.Module) -> Callable[..., Any] | None:
    """Return a forward function for the module, if it is attention that calls the usual RoPE of its own source file.

    It is the module's own code, for which only that one name means something else. transformers stays as it is.
    """
    forward = _with_fused_rope(type(module).forward)
    return MethodType(forward, module) if forward else None


@cache
def _with_fused_rope(forward: Callable[..., Any]) -> Callable[..., Any] | None:
    inner = inspect.unwrap(forward)
    if not isinstance(inner, FunctionType) or _NAME not in inner.__code__.co_names:
        return None
    usual, inputs = inner.__globals__.get(_NAME), _trial_inputs(torch.device("cpu"), torch.float32, tokens=5)
    try:
        torch.testing.assert_close(usual(*inputs), _plain(*inputs))  # type: ignore[misc]
    except Exception:  # It takes other arguments, or pairs the dimensions in another way.
        return None
    return _rebuilt(forward, inner.__globals__ | {_NAME: partial(_apply, usual)})


def _rebuilt(function: Any, names: dict[str, Any]) -> Callable[..., Any]:
    """Copy a function so that it has other global names. A decorator's wrapper is copied around the copy."""
    cells = function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        inside = CellType(_rebuilt(wrapped, names))
        cells, names = tuple(inside if own.cell_contents is wrapped else own for own in cells), function.__globals__
    twin = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__, twin.__signature__ = function.__kwdefaults__, inspect.signature(function)  # type: ignore[attr-defined]
    return twin


def _apply(usual: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 4 or kwargs:
        return usual(*args, **kwargs)
    query, key, cos, sin = args
    is_whole = query.ndim == key.ndim == 4 and query.shape[2:] == key.shape[2:] == cos.shape[1:] == sin.shape[1:]
    if is_whole and is_worth_fusing(query, ROPE):
        return _fused(*args)
    is_plain = all(type(part) is Tensor and part.is_cpu and part.dtype is query.dtype for part in args)
    return _lean(*args) if is_whole and is_plain and not (cos.requires_grad or sin.requires_grad) else usual(*args)
