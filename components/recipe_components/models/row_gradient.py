"""The gradient of an embedding or a head, which is made a tile of rows at a time when it is stored."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from recipe_components.models.placement import ReadByRows
from recipe_components.storage.tensor_files import PIECE_ELEMENTS

aten = torch.ops.aten

# Makes some rows of a gradient. The function that it is given reads the same rows of the weight.
Term = Callable[[slice, Callable[[], Tensor]], Tensor]

_is_allowed = ContextVar("are_row_gradients_allowed", default=False)


@contextmanager
def row_gradients_allowed() -> Iterator[None]:
    """Promise that the gradients of the forward passes inside are used before any weight changes."""
    token = _is_allowed.set(True)
    try:
        yield
    finally:
        _is_allowed.reset(token)


def takes_row_gradient(weight: Tensor) -> bool:
    return isinstance(weight, ReadByRows) and weight.requires_grad and torch.is_grad_enabled() and _is_allowed.get()


class RowGradient(Tensor):
    """A sum of terms, added from left to right. Adding two makes nothing yet, and any other operation makes it whole.

    Attributes:
        tile_rows: The rows that a term must be asked for at a time, if another number might round in another way.
    """

    weight: Tensor
    terms: Sequence[Term]
    tile_rows: int | None
    value: Tensor | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, weight: Tensor, terms: Sequence[Term], tile_rows: int | None = None) -> "RowGradient":
        self = Tensor._make_wrapper_subclass(cls, weight.shape, dtype=weight.dtype, device=weight.device)
        self.weight, self.terms, self.tile_rows, self.value = weight, terms, tile_rows, None
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RowGradient(size={tuple(self.shape)}, dtype={self.dtype})"

    def rows(self, span: slice, matrix: Callable[[], Tensor]) -> Tensor:
        if self.value is not None:
            return self.value[span].clone()
        total = self.terms[0](span, matrix).to(self.dtype)
        for term in self.terms[1:]:
            total += term(span, matrix).to(self.dtype)
        return total

    def tiles(self) -> Iterator[tuple[slice, Tensor]]:
        size = self.tile_rows or max(PIECE_ELEMENTS // self.shape[1], 1)
        for start in range(0, len(self), size):
            span = slice(start, min(start + size, len(self)))
            yield span, self.rows(span, cache(partial(self._matrix, span)))

    def _matrix(self, span: slice) -> Tensor:
        weight = self.weight
        return next(weight.rows_in_turn([span])) if isinstance(weight, ReadByRows) else weight.detach()[span]

    def whole(self) -> Tensor:
        if self.value is None:
            value = torch.empty(self.shape, dtype=self.dtype, device=self.device)
            for span, rows in self.tiles():
                value[span] = rows
            self.value, self.terms = value, ()
        return self.value

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if not kwargs and all(isinstance(own, cls) and own.value is None for own in args):
            first, last = args[0], args[-1]
            if func is aten.detach.default:
                return cls(first.weight, first.terms, first.tile_rows)
            if func is aten.add.Tensor:
                return cls(first.weight, [*first.terms, last.rows], first.tile_rows or last.tile_rows)
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs or {}))
        return func(*args, **kwargs)
