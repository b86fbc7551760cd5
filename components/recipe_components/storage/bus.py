"""Moves tensors between pinned host memory and the device on the copy stream, so that the host never waits."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recipe_components.storage.backends import Backend
from recipe_components.storage.tensor_files import HostMemory, StoredTensor

# With one, arithmetic would wait for the block that was asked for just before that tensor left.
MOST_LEAVING = 2

# Returns a tensor that was asked for earlier, and has the device's arithmetic wait until it is there.
Arrival = Callable[[], Tensor]


class _Copy(NamedTuple):
    number: int
    done: Any
    on_device: Tensor
    is_leaving: bool


class Bus:
    """Copies run in the order of the calls, so a value that is put and then fetched comes back whole.

    It holds each device tensor until the arithmetic has waited for its copy, or torch would hand its memory to the
    next operation. `record_stream` would hold as many as the host is ahead by, which no budget could count on.
    """

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.backend = backend
        self.device = device
        self.under_way: deque[_Copy] = deque()
        self.numbers = count()

    def allocate(self, dtype: torch.dtype, shape: tuple[int, ...], scale: float | None = None) -> StoredTensor:
        return StoredTensor(PinnedMemory(self, math.prod(shape) * dtype.itemsize), 0, dtype, shape, scale)

    def empty_like(self, tensor: Tensor) -> Tensor:
        """Return pinned memory in the tensor's own layout, since another might lead to other kernels."""
        strides = torch.empty_like(tensor, device="meta").stride()
        return self.backend.staging_buffer(tensor.nbytes).view(tensor.dtype).as_strided(tensor.shape, strides)

    def fetch(self, source: Tensor | StoredTensor) -> Arrival:
        """Start a copy to the device. What lies in a file is read only when it is taken, and the host waits for it."""
        if (host := pinned_view(source)) is None:
            assert isinstance(source, StoredTensor)
            return lambda: source.read().to(self.device)
        value = torch.empty_like(host, device=self.device)
        return partial(self._arrived, self._start(value, [(value, host)], is_leaving=False))

    def fetch_parts(self, parts: Sequence[Tensor]) -> Arrival:
        """Start to fetch the bytes of several buffers as one tensor."""
        value = torch.empty(sum(map(len, parts)), dtype=torch.uint8, device=self.device)
        return partial(self._arrived, self._start(value, _paired(value, parts), is_leaving=False))

    def in_turn(self, sources: Iterable[Tensor | StoredTensor]) -> Iterator[Tensor]:
        """Yield each on the device, while the next is on its way."""
        arrivals: deque[Arrival] = deque()
        for source in sources:
            arrivals.append(self.fetch(source))
            if len(arrivals) > self.backend.is_asynchronous:
                yield arrivals.popleft()()
        while arrivals:
            yield arrivals.popleft()()

    def put(self, value: Tensor, destination: Tensor | StoredTensor) -> None:
        """Start a copy from the device. The value must not be changed afterwards."""
        if (host := pinned_view(destination)) is None:
            assert isinstance(destination, StoredTensor)
            return destination.write(value)
        value = value.detach().to(host.dtype)
        # Any other layout would be put in order by a kernel on the copy stream, in memory of that stream's own.
        if value.shape != host.shape or value.stride() != host.stride():
            value = torch.empty_like(host, device=value.device).copy_(value.reshape(host.shape))
        self._start(value, [(value, host)], is_leaving=True)

    def put_in_parts(self, value: Tensor, parts: Sequence[Tensor]) -> None:
        """Start to copy a value's bytes into several buffers."""
        self._start(value := value.detach().contiguous(), _paired(value, parts), is_leaving=True)

    def finish(self) -> None:
        """Have the arithmetic wait for every copy so far, and let go of their tensors."""
        if self.under_way:
            self._arrived(self.under_way[-1])

    def settle(self) -> None:
        """Have the host wait for the device, after which it may touch the pinned memory itself."""
        self.backend.wait("copy", self.backend.record("compute"))
        self.backend.host_wait(self.backend.record("copy"))

    def _start(self, value: Tensor, pairs: Sequence[tuple[Tensor, Tensor]], is_leaving: bool) -> _Copy:
        """Copy between each part of a device's `value` and its place on the host."""
        if is_leaving and len(leaving := [own for own in self.under_way if own.is_leaving]) >= MOST_LEAVING:
            self._arrived(leaving[-MOST_LEAVING])
        # Also for a new tensor: work that is still queued may use its memory under an earlier name.
        self.backend.wait("copy", self.backend.record("compute"))
        for on_device, on_host in pairs:
            self.backend.copy(*((on_device, on_host) if is_leaving else (on_host, on_device)))
        copy = _Copy(next(self.numbers), self.backend.record("copy"), value, is_leaving)
        if self.backend.is_asynchronous:
            self.under_way.append(copy)
        return copy

    def _arrived(self, copy: _Copy) -> Tensor:
        self.backend.wait("compute", copy.done)
        while self.under_way and self.under_way[0].number <= copy.number:
            self.under_way.popleft()
        return copy.on_device


def _paired(value: Tensor, parts: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return list(zip(value.view(-1).view(torch.uint8).split(list(map(len, parts))), parts, strict=True))


class PinnedMemory(HostMemory):
    """Host memory that a bus copies to and from. Whoever reads or writes it as a file first waits for those copies."""

    def __init__(self, bus: Bus, nbytes: int) -> None:
        self.bus = bus
        self.buffer = bus.backend.staging_buffer(nbytes)
        super().__init__(self.buffer)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.bus.settle()
        super().read_into(offset, buffer)

    def write(self, offset: int, data: memoryview) -> None:
        self.bus.settle()
        super().write(offset, data)


def pinned_view(value: Tensor | StoredTensor) -> Tensor | None:
    """Return a value's own host memory as a tensor, unless it is in a file or has yet to be scaled."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(value.file, PinnedMemory) or value.scale is not None:
        return None
    return value.file.buffer[value.offset : value.offset + value.nbytes].view(value.dtype).view(value.shape)
