"""The few blocks that are in memory, in buffers that are allocated once."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recipe_components.storage.backends import Backend
from recipe_components.storage.tensor_files import StoredTensor
from recipe_components.swap.placeholders import Widened
from recipe_components.swap.transfer import Transfer
from recipe_engine import TrainingError
from recipe_engine.errors import first_line

# As torch's own allocators align, because a kernel may round differently on memory that is aligned less.
_ALIGNMENT = 512
# In seconds. Two events in a row on a stream lie a few microseconds apart.
_NO_WAIT = 1e-4


def lay_out(sizes: Sequence[int]) -> tuple[list[int], int]:
    """Return where each weight starts in its slot, and the bytes that they need together."""
    *offsets, end = accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)
    return offsets, end


@dataclass(frozen=True)
class SwappedWeight:
    """A parameter, where its value is kept, the NaN that it shows while its block is out, and its place in a slot."""

    parameter: nn.Parameter
    stored: StoredTensor
    placeholder: Tensor
    offset: int

    def view_in(self, buffer: Tensor) -> Tensor:
        own = buffer[self.offset : self.offset + self.placeholder.nbytes]
        return own.view(self.placeholder.dtype).view(self.placeholder.shape)

    def show(self, value: Tensor) -> None:
        if isinstance(self.parameter, Widened):
            self.parameter.narrow_value = value
        else:
            self.parameter.data = value


@dataclass(frozen=True)
class Block:
    """A block's swapped weights. Its `image`, if it has one, is all of them in host memory, as they lie in a slot."""

    weights: list[SwappedWeight]
    nbytes: int
    image: Tensor | None


class Wait(NamedTuple):
    """One use of a block: whether it had been read by then, and for how long the host and the device waited."""

    was_read: bool
    on_host: float
    on_device: Callable[[], float]


@dataclass
class Usage:
    waits: list[Wait] = field(default_factory=list)
    read_bytes: int = 0

    @property
    def hit_rate(self) -> float:
        return sum(own.was_read and own.on_device() < _NO_WAIT for own in self.waits) / max(len(self.waits), 1)

    @property
    def stall_seconds(self) -> float:
        return sum(own.on_host + own.on_device() for own in self.waits)


@dataclass
class _Slot:
    buffer: Tensor
    block: int | None = None
    arrival: Future[Any] | None = None


def slot_users(count: int, prefetch: int, resident: Collection[int]) -> list[list[int]]:
    """The blocks that use each slot. It is always the same: autograd saves views of weights, so they must not move."""
    ring = [index for index in range(count) if index not in resident]
    return [[index] for index in resident] + [ring[i :: prefetch + 1] for i in range(min(prefetch + 1, len(ring)))]


class Window:
    """A slot for each resident block, and a ring of prefetch + 1 slots in which the others take turns.

    Args:
        warms_cache: Where there is no slot to read ahead into, read the next block into the system's cache.
    """

    def __init__(self, backend: Backend, device: torch.device, warms_cache: bool = False) -> None:
        self.warms_cache = warms_cache
        self.blocks: Sequence[Block] = ()
        self.backend = backend
        self.device = device
        self.transfer = Transfer(backend)
        self.reader = self._new_reader()
        self.usage: Usage | None = None  # Only a training step keeps count.
        self.in_use: tuple[int, int] | None = None
        self.slots: list[_Slot] = []
        self.slot_of: dict[int, _Slot] = {}

    def hold(self, blocks: Sequence[Block]) -> None:
        """Take these blocks in place of the present ones, with one slot for all."""
        self.forget(range(len(self.blocks)))
        self.blocks = blocks
        self.arrange(0, ())

    @property
    def nbytes(self) -> int:
        return sum(slot.buffer.nbytes for slot in self.slots)

    def arrange(self, prefetch: int, resident: Collection[int]) -> None:
        """Make the slots anew. Call it only between passes, when autograd holds no view of one."""
        self.forget(range(len(self.blocks)))
        self.drain()
        self.slots, self.slot_of, self.prefetch = [], {}, prefetch
        self.ring = [index for index in range(len(self.blocks)) if index not in resident]
        for users in slot_users(len(self.blocks), prefetch, resident):
            nbytes = max(self.blocks[index].nbytes for index in users)
            self.slots.append(_Slot(torch.empty(nbytes, dtype=torch.uint8, device=self.device)))
            self.slot_of |= dict.fromkeys(users, self.slots[-1])

    def acquire(self, index: int, direction: int) -> None:
        """Make a block usable, and start reading those that follow it in `direction` (1 or -1)."""
        if self.in_use == (index, direction):  # The next micro-batch of a group.
            return
        started, slot = perf_counter(), self.slot_of[index]
        was_read = bool(slot.block == index and slot.arrival and slot.arrival.done())
        earlier, later = self.ring[: bisect_left(self.ring, index)], self.ring[bisect_right(self.ring, index) :]
        self.in_use, coming = None, later if direction > 0 else earlier[::-1]
        for wanted in [index, *coming[: self.prefetch]]:
            self._request(wanted)
        with self.backend.annotated(f"swap: wait for block {index}"):
            on_device = self.backend.timed_wait(self._arrived(slot))
        for weight in self.blocks[index].weights:
            weight.show(weight.view_in(slot.buffer))
        self.in_use = index, direction
        if coming and self.warms_cache and not self.prefetch and self.backend.is_host:
            # It ends with this block's turn, so it never keeps the real read waiting. That one reports any error.
            stored = [weight.stored for weight in self.blocks[coming[0]].weights]
            self.reader.submit(self.transfer.warm_up, stored, lambda: self.in_use == (index, direction))
        if self.usage:
            self.usage.waits.append(Wait(was_read, perf_counter() - started, on_device))

    def forget(self, stale: Collection[int]) -> None:
        """Finish the reads under way, and have these blocks read again. Their stored values may then be changed."""
        self._finish_reading()
        self.in_use = None
        for slot in self.slots:
            if slot.block in stale:
                self._evict(slot)

    def drain(self) -> None:
        """Have the host wait for every copy, after which the slots may be freed."""
        self._finish_reading()
        self.backend.host_wait(self.backend.record("copy"))

    def _finish_reading(self) -> None:
        self.reader.shutdown()
        self.reader = self._new_reader()

    def _new_reader(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "swap-reader", initializer=self.backend.enter_thread)

    def _arrived(self, slot: _Slot) -> Any:
        assert slot.arrival
        try:
            return slot.arrival.result()
        except (MemoryError, RuntimeError) as error:  # torch reports a lack of host memory as a RuntimeError.
            raise TrainingError(
                f"swap: block {slot.block} could not be loaded: {first_line(error)}. "
                "If memory ran out, lower swap.prefetch or swap.memory. Checkpoints are untouched."
            ) from error

    def _evict(self, slot: _Slot) -> None:
        for weight in self.blocks[slot.block].weights if slot.block is not None else ():
            weight.show(weight.placeholder)
        slot.block = slot.arrival = None

    def _request(self, index: int) -> None:
        slot, block = self.slot_of[index], self.blocks[index]
        if slot.block == index:
            return
        # A block leaves only when its slot is needed, so the last of the forward pass are still there for backward.
        self._evict(slot)
        pairs: list[tuple[Tensor | StoredTensor, Tensor]]
        if block.image is None:
            pairs = [(weight.stored, weight.view_in(slot.buffer)) for weight in block.weights]
        else:
            pairs = [(block.image, slot.buffer[: block.nbytes])]
        job = pairs, self.backend.record("compute"), f"swap: load block {index}"
        if self.usage:
            self.usage.read_bytes += sum(source.nbytes for source, _ in pairs)
        slot.block = index
        # Queueing an image's copy takes no time, and a second thread would first have to wait for the interpreter.
        if self.backend.is_threadsafe and not (self.backend.is_asynchronous and block.image is not None):
            slot.arrival = self.reader.submit(self.transfer.run, *job)
        else:
            slot.arrival = Future()
            slot.arrival.set_result(self.transfer.run(*job))
