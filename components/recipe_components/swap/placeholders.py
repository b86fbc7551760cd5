"""Placeholders for values that are held in another form. Any torch operation on them gives the usual result."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from recipe_components.models.row_gradient import RowGradient
from recipe_components.storage.bus import Bus, pinned_view
from recipe_components.storage.tensor_files import StoredTensor, pieces_of
from recipe_engine import TrainingError
from recipe_engine.mesh import sent_to

aten = torch.ops.aten


class Scratch:
    """Room for the one matrix that is in use. A new tensor for each would cost a page fault for every 4 KiB."""

    def __init__(self) -> None:
        self.buffer = torch.empty(0, dtype=torch.uint8)

    def reserve(self, nbytes: int, device: torch.device) -> None:
        self.buffer = torch.empty(0, dtype=torch.uint8)  # First, so that the old and the new are never both there.
        self.buffer = torch.zeros(nbytes, dtype=torch.uint8, device=device)

    def grown_for(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes > len(self.buffer):
            self.reserve(tensor.nbytes, self.buffer.device)
        return self.like(tensor, tensor.dtype)

    def like(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        nbytes = tensor.numel() * dtype.itemsize
        if not 0 < nbytes <= len(self.buffer):
            return torch.empty_like(tensor, dtype=dtype)
        strides = torch.empty_like(tensor, device="meta").stride()
        return self.buffer[:nbytes].view(dtype).as_strided(tensor.shape, strides)


class ReadOnly(Tensor):
    """A placeholder whose value may be made in the scratch, which has room for one of an operation's arguments."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class Widened(ReadOnly):
    """A read-only tensor that is held in a narrower type, and cast for the length of each operation.

    Its views are views of the narrow one, so autograd never saves a cast copy.
    """

    narrow_value: Tensor
    factor: float | None
    scratch: Scratch

    def __new__(cls, narrow: Tensor, dtype: torch.dtype, factor: float | None, scratch: Scratch) -> "Widened":
        # The NaN that shows while a block is out has no strides, and the weight that takes its place is contiguous.
        strides = narrow.stride() if any(narrow.stride()) else None
        self = Tensor._make_wrapper_subclass(cls, narrow.shape, strides, dtype=dtype, device=narrow.device)
        self.narrow_value, self.factor, self.scratch = narrow, factor, scratch
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Widened({self.narrow_value}, dtype={self.dtype})"

    def _cast(self, in_scratch: bool) -> Tensor:
        narrow = self.narrow_value
        if narrow.dtype is self.dtype:
            return narrow
        wide = self.scratch.like(narrow, self.dtype).copy_(narrow) if in_scratch else narrow.to(self.dtype)
        return wide.mul_(self.factor) if self.factor else wide

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if is_plain_view(func):
            own = args[0]
            views = func(own.narrow_value, *args[1:], **kwargs or {})
            return tree_map_only(Tensor, lambda view: cls(view, own.dtype, own.factor, own.scratch), views)
        return computed_with_values(cls, cls._cast, func, args, kwargs)


def is_plain_view(func: Any) -> bool:
    """Where autograd is off for good, as in another tensor's dispatch, `to` arrives whole and passes for a view."""
    return (
        func.is_view and func not in (aten.as_strided.default, aten.view.dtype) and func.overloadpacket is not aten.to
    )


def computed_with_values(kind: Any, value_of: Callable[[Any, bool], Tensor], func: Any, args: Any, kwargs: Any) -> Any:
    """Run an operation on the values of its read-only placeholders. `value_of` is told if it may use the scratch."""
    if func is aten.set_.source_Tensor and args[0] is args[1]:  # As torch's parametrizations do, for peft.
        return args[0]
    if any(isinstance(item, kind) for item in _changed_by(func, args, kwargs)):
        raise TrainingError(
            f"{func} would change a swapped weight, or a part of a swapped gradient, and the change would be lost. "
            "Change whole gradients only, or use --swap null."
        )
    is_alone = not func.is_view and sum(isinstance(leaf, ReadOnly) for leaf in tree_leaves((args, kwargs))) == 1
    args, kwargs = tree_map_only(kind, lambda own: value_of(own, is_alone), (args, kwargs or {}))
    return func(*args, **kwargs)


@dataclass
class Source:
    """The value of a `Streamed`.

    Attributes:
        in_memory: A copy on the device, if there is room for one.
        factors: What the stored numbers are yet to be multiplied by, so that clipping need not write them again.
    """

    stored: StoredTensor
    bus: Bus
    scratch: Scratch
    in_memory: Tensor | None = None
    factors: list[Any] = field(default_factory=list)

    def in_turn(self, parts: Iterable[StoredTensor]) -> Iterator[Tensor]:
        for value in self.bus.in_turn(parts):
            yield self.scaled(value)

    def scaled(self, value: Tensor) -> Tensor:
        for factor in self.factors:
            value.mul_(factor)
        return value

    def read(self) -> Tensor:
        return self.scaled(self.bus.fetch(self.stored)())

    def write(self, value: Tensor) -> None:
        if isinstance(value, RowGradient):
            for span, rows in value.tiles():
                self.bus.put(rows, self.stored.rows(span.start, span.stop))
        else:
            self.bus.put(value, self.stored)
        self.factors.clear()

    def whole(self) -> Tensor:
        return self.read() if self.in_memory is None else self.in_memory

    def rows(self, spans: Iterable[slice]) -> Iterator[Tensor]:
        if self.in_memory is not None:
            return (self.in_memory[span] for span in spans)
        return self.in_turn(self.stored.rows(span.start, span.stop) for span in spans)

    @cached_property
    def mapped(self) -> Tensor | None:
        host = pinned_view(self.stored)
        return None if host is None else self.bus.backend.mapped(host)

    def look_up(self, indices: Tensor) -> Tensor:
        if self.in_memory is not None:
            return self.in_memory[indices]
        if self.mapped is not None:  # The device picks its rows itself, so the host need not learn which they are.
            self.bus.finish()
            return F.embedding(indices, self.mapped)
        rows, places = indices.cpu().unique(return_inverse=True)
        if len(rows) and not 0 <= rows[0] <= rows[-1] < self.stored.shape[0]:
            raise IndexError("index out of range in an embedding")
        found = [self.stored.rows(row, row + 1).read() for row in rows.tolist()] or [self.stored.rows(0, 0).read()]
        return sent_to(torch.cat(found)[places], self.bus.device)


class Streamed(Tensor):
    """A tensor that stays in the store. An embedding lookup or a slice of rows reads only those rows."""

    source: Source
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: Source, dtype: torch.dtype) -> "Streamed":
        self = Tensor._make_wrapper_subclass(cls, source.stored.shape, dtype=dtype, device=source.bus.device)
        self.source = source
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Streamed(size={tuple(self.shape)}, dtype={self.dtype})"

    def is_in_memory(self) -> bool:
        return self.source.in_memory is not None

    def rows_in_turn(self, spans: Iterable[slice]) -> Iterator[Tensor]:
        return map(self._widened, self.source.rows(spans))

    def _widened(self, narrow: Tensor) -> Widened:
        return Widened(narrow, self.dtype, None, self.source.scratch)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if isinstance(args[0], cls) and not kwargs and (result := args[0]._shortcut(func, *args[1:])) is not None:
            return result
        if func.is_view:
            return func(args[0]._widened(args[0].source.whole()), *args[1:], **kwargs or {})
        changed = [item for item in _changed_by(func, args, kwargs) if isinstance(item, cls)]
        values = {id(own): own.source.whole().to(own.dtype) for own in tree_leaves((args, kwargs)) if type(own) is cls}
        args, kwargs = tree_map_only(cls, lambda own: values[id(own)], (args, kwargs or {}))
        result = func(*args, **kwargs)
        for own in changed:
            own.source.write(values[id(own)])
            result = own if result is values[id(own)] else result
        return result

    def _shortcut(self, func: Any, *args: Any) -> Tensor | None:
        """The result of an operation that needs only a part of the value at a time."""
        source = self.source
        if func in (aten.detach.default, aten.alias.default):
            return Streamed(source, self.dtype)
        if func is aten.embedding.default:
            return source.look_up(args[0]).to(self.dtype)
        if func is aten.slice.Tensor and len(args) == 3 and args[0] == 0:
            start, stop, _ = slice(*args[1:]).indices(len(self))
            return next(self.rows_in_turn([slice(start, max(start, stop))]))
        if func is aten.mul_.Tensor and isinstance(args[0], Tensor) and args[0].ndim == 0 and not self.requires_grad:
            source.factors.append(args[0].clone())
            return self
        if func in (aten.add.Tensor, aten.add_.Tensor) and isinstance(added := args[0], RowGradient):
            total = RowGradient(added.weight, [lambda span, _: next(source.rows([span])), added.rows], added.tile_rows)
            if func is aten.add.Tensor:
                return total
            source.write(total)
            return self
        if func is aten.add_.Tensor and type(args[0]) is Tensor and args[0].shape == self.shape:
            pieces = source.stored.pieces()
            for piece, value, part in zip(pieces, source.in_turn(pieces), pieces_of(args[0]), strict=True):
                source.bus.put(value.add_(part), piece)
            source.factors.clear()
            return self
        return None


def _changed_by(func: Any, args: Any, kwargs: Any) -> list[Any]:
    schema = func._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | (kwargs or {})
    return tree_leaves([given.get(item.name) for item in schema if item.alias_info and item.alias_info.is_write])
