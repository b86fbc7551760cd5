"""The few blocks that are in memory, in a ring of buffers that is allocated once."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from recipe_components.models.tensor_files import StoredTensor
from recipe_components.swap.backends import Backend
from recipe_components.swap.transfer import Transfer

# As torch's own allocators align, because a kernel may round differently on memory that is aligned less.
_ALIGNMENT = 512


@dataclass(frozen=True)
class SwappedWeight:
    """A frozen parameter, where its value is kept, and the NaN that it shows while its block is out."""

    parameter: nn.Parameter
    stored: StoredTensor
    placeholder: Tensor


@dataclass
class Usage:
    hits: int = 0
    misses: int = 0
    stall_seconds: float = 0.0
    read_bytes: int = 0


@dataclass
class _Slot:
    buffer: Tensor
    block: int | None = None
    arrival: Future[Any] | None = None


class Window:
    """Block i always uses slot i mod (prefetch + 1): autograd saves views of weights, so they must not move."""

    def __init__(
        self, blocks: Sequence[Sequence[SwappedWeight]], prefetch: int, backend: Backend, device: torch.device
    ) -> None:
        self.blocks = blocks
        self.prefetch = prefetch
        self.backend = backend
        self.transfer = Transfer(backend)
        self.reader = ThreadPoolExecutor(1, "swap-reader")
        self.usage = Usage()
        count = min(prefetch + 1, len(blocks))
        sizes = [sum(map(_room_for, block)) for block in blocks]
        self.slots = [_Slot(torch.empty(max(sizes[i::count]), dtype=torch.uint8, device=device)) for i in range(count)]
        self.views = [_lay_out(block, self._slot(index).buffer) for index, block in enumerate(blocks)]

    @property
    def nbytes(self) -> int:
        return sum(slot.buffer.nbytes for slot in self.slots)

    def acquire(self, index: int, direction: int) -> None:
        """Make a block usable, and start reading those that follow it in `direction` (1 or -1)."""
        started = perf_counter()
        slot = self._slot(index)
        if slot.block == index and slot.arrival and slot.arrival.done():
            self.usage.hits += 1
        else:
            self.usage.misses += 1
        for ahead in range(self.prefetch + 1):
            if 0 <= index + ahead * direction < len(self.blocks):
                self._request(index + ahead * direction)
        assert slot.arrival
        self.backend.wait("compute", slot.arrival.result())
        for weight, view in zip(self.blocks[index], self.views[index], strict=True):
            weight.parameter.data = view
        self.usage.stall_seconds += perf_counter() - started

    def drain(self) -> None:
        """Wait for the reads under way, so that nothing is written to the slots after this."""
        self.reader.shutdown()
        self.reader = ThreadPoolExecutor(1, "swap-reader")

    def _slot(self, index: int) -> _Slot:
        return self.slots[index % len(self.slots)]

    def _request(self, index: int) -> None:
        slot = self._slot(index)
        if slot.block == index:
            return
        # A block leaves only when its slot is needed, so the last of the forward pass are still there for backward.
        for weight in self.blocks[slot.block] if slot.block is not None else ():
            weight.parameter.data = weight.placeholder
        pairs = [(weight.stored, view) for weight, view in zip(self.blocks[index], self.views[index], strict=True)]
        free = self.backend.record("compute")
        self.usage.read_bytes += sum(stored.nbytes for stored, _ in pairs)
        slot.block = index
        if self.backend.is_threadsafe:
            slot.arrival = self.reader.submit(self.transfer.run, pairs, free)
        else:
            slot.arrival = Future()
            slot.arrival.set_result(self.transfer.run(pairs, free))


def _room_for(weight: SwappedWeight) -> int:
    return -(-weight.parameter.nbytes // _ALIGNMENT) * _ALIGNMENT


def _lay_out(block: Sequence[SwappedWeight], buffer: Tensor) -> list[Tensor]:
    views, offset = [], 0
    for weight in block:
        parameter = weight.parameter
        views.append(buffer[offset : offset + parameter.nbytes].view(parameter.dtype).view(parameter.shape))
        offset += _room_for(weight)
    return views
