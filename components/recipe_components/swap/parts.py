"""Frozen matrices that are read for each use, so that not even one whole block has to be in memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from recipe_components.models.placement import offload
from recipe_components.storage.bus import Bus, pinned_view
from recipe_components.storage.tensor_files import PIECE_ELEMENTS, StoredTensor
from recipe_components.swap.placeholders import ReadOnly, Scratch, computed_with_values, is_plain_view
from recipe_components.swap.transfer import Transfer
from recipe_components.swap.window import Block, Wait, Window, lay_out

aten = torch.ops.aten


def is_part(parameter: Tensor) -> bool:
    """A trained matrix's gradient needs its slot, and the kernels for packed bytes need their address."""
    return parameter.ndim > 1 and parameter.is_floating_point() and not parameter.requires_grad


def part_bytes(parameter: Tensor) -> int:
    """Return the room that one use needs. Of fused experts, that is one expert's."""
    return parameter.nbytes // (len(parameter) if parameter.ndim == 3 else 1)


def scratch_bytes(weights: Iterable[Tensor]) -> int:
    """Return the room for the largest value that is cast or read for one use."""
    sizes = (part_bytes(own) if isinstance(own, Part) else own.nbytes for own in weights if isinstance(own, ReadOnly))
    return max(sizes, default=0)


@dataclass
class PartReader:
    """Brings stretches of stored matrices to the device, in the type that the model sees.

    Attributes:
        is_allowed: The recipe has nothing that needs whole blocks.
    """

    window: Window
    bus: Bus
    scratch: Scratch
    is_allowed: bool
    is_on: bool = False

    def hold(self, blocks: Sequence[Block], by_parts: bool) -> None:
        """Give the window these blocks, or with `by_parts` all but their frozen matrices."""
        weights = [weight.parameter for block in blocks for weight in block.weights]
        self.is_on = by_parts and self.is_allowed and any(map(is_part, weights))
        self.window.hold([])
        self.window.hold([self._without_parts(block) for block in blocks] if self.is_on else blocks)
        self.scratch.reserve(scratch_bytes(weights), self.bus.device)

    def take_over(self) -> None:
        """Go on by parts, if that is possible. Call it only between passes."""
        if not self.is_on:
            self.hold(self.window.blocks, by_parts=True)

    def _without_parts(self, block: Block) -> Block:
        rest = [weight for weight in block.weights if not is_part(weight.parameter)]
        for weight in (own for own in block.weights if is_part(own.parameter)):
            parameter, stored = weight.parameter, weight.stored
            view = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            offload(parameter, Part(view, replace(stored, shape=(stored.numel(),)), self), stored)
        offsets, nbytes = lay_out([weight.placeholder.nbytes for weight in rest])
        return Block([replace(own, offset=offset) for own, offset in zip(rest, offsets, strict=True)], nbytes, None)

    def read(self, stretch: StoredTensor, dtype: torch.dtype, in_scratch: bool) -> Tensor:
        started, shape = perf_counter(), torch.empty(stretch.shape, dtype=dtype, device="meta")
        value = self.scratch.grown_for(shape) if in_scratch else torch.empty_like(shape, device=self.bus.device)
        if pinned_view(stretch) is None and stretch.scale is None:
            # Its staging buffers are used again and again, where each new piece would cost page faults.
            arrived = self.transfer.run([(stretch, value)], self.bus.backend.record("compute"))
            self.bus.backend.wait("compute", arrived)
        else:
            for piece, place in zip(self.bus.in_turn(stretch.pieces()), value.split(PIECE_ELEMENTS), strict=True):
                place.copy_(piece)
        if usage := self.window.usage:
            usage.read_bytes += stretch.nbytes
            usage.waits.append(Wait(False, perf_counter() - started, float))
        return value

    @cached_property
    def transfer(self) -> Transfer:
        """Not the window's, which its reader may be using."""
        return Transfer(self.bus.backend)


class Part(ReadOnly):
    """A read-only view of a stored matrix. Its numbers are read only to compute with, so autograd saves none."""

    view_on_meta: Tensor
    flat: StoredTensor
    reader: PartReader

    def __new__(cls, view: Tensor, flat: StoredTensor, reader: PartReader) -> "Part":
        self = Tensor._make_wrapper_subclass(cls, view.shape, view.stride(), dtype=view.dtype, device=reader.bus.device)
        self.view_on_meta, self.flat, self.reader = view, flat, reader
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Part(size={tuple(self.shape)}, dtype={self.dtype})"

    def _value(self, in_scratch: bool) -> Tensor:
        view, start = self.view_on_meta, int(self.view_on_meta.storage_offset())
        if not view.numel():
            return torch.empty_like(view, device=self.device)
        last = start + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        value = self.reader.read(self.flat.rows(start, last + 1), self.dtype, in_scratch)
        return value.as_strided(view.shape, view.stride())

    def _seen_as(self, view: Tensor) -> "Part":
        return Part(view, self.flat, self.reader)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if is_plain_view(func):
            return tree_map_only(Tensor, args[0]._seen_as, func(args[0].view_on_meta, *args[1:], **kwargs or {}))
        if func is aten._grouped_mm.default and len(args) == 3 and not kwargs and _is_by_rows(*args):
            return _expert_by_expert(*args)
        return computed_with_values(cls, cls._value, func, args, kwargs)


def _is_by_rows(rows: Tensor, stack: Tensor, ends: Tensor | None) -> bool:
    return isinstance(stack, Part) and (rows.ndim, stack.ndim) == (2, 3) and ends is not None


def _expert_by_expert(rows: Tensor, stack: Part, ends: Tensor) -> Tensor:
    """Read only the experts that have rows, one at a time."""
    output = rows.new_zeros(len(rows), stack.shape[2])
    for expert, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
        if stop > start:
            matrix = stack._seen_as(stack.view_on_meta[expert : expert + 1])._value(in_scratch=True)
            output[start:stop] = aten._grouped_mm(rows[start:stop], matrix, ends[expert : expert + 1] - start)
    return output
