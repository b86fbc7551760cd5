"""Has a trained embedding that is in the store get its gradient by rows, since nearly all of it is zero."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from recipe_components.models.row_gradient import RowGradient, takes_row_gradient


def look_up_by_rows(model: nn.Module, trained: Container[Tensor]) -> None:
    for layer in model.modules():
        # Around the whole of its code, since a subclass may scale what it has looked up, or shift the indices.
        if (
            isinstance(layer, nn.Embedding)
            and layer.weight in trained
            and not (layer.sparse or layer.scale_grad_by_freq)
        ):
            layer.forward = partial(_forward, layer.forward)  # type: ignore[method-assign]


def _forward(usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _ByRows():
        return usual(*args, **kwargs)


class _ByRows(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding and takes_row_gradient(args[1]):
            return _Lookup.apply(*args, kwargs["padding_idx"])
        return func(*args, **kwargs or {})


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.weight, ctx.padding = weight, -1 if padding is None else padding % len(weight)
        return F.embedding(indices, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, RowGradient(ctx.weight, [partial(_rows, gradient, ctx.saved_tensors[0], ctx.padding)]), None


def _rows(gradient: Tensor, indices: Tensor, padding: int, span: slice, matrix: object) -> Tensor:
    """Use torch's own kernel, for its order of summation. To it, the tokens of other rows are padding."""
    count = span.stop - span.start
    is_here = (indices >= span.start) & (indices < span.stop) & (indices != padding)
    places = (indices - span.start).where(is_here, count)
    return torch.ops.aten.embedding_dense_backward(gradient, places, count + 1, count, False)[:count]
