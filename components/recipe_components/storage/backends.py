"""How bytes reach the compute device, and how that is ordered against the work queued there."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from recipe_components.storage import pinned
from recipe_components.trials import passes

Stream = Literal["compute", "copy"]


class Backend(Protocol):
    """Two queues of device work. An event stands for all that its stream had been given when it was recorded.

    Attributes:
        is_threadsafe: Whether a second thread may queue copies.
        is_host: Whether the device's memory is the host's, so that a file can be read straight into it.
        is_asynchronous: Whether copies run beside the arithmetic, so that it pays to start them early.
    """

    is_threadsafe: bool
    is_host: bool
    is_asynchronous: bool

    def staging_buffer(self, nbytes: int) -> Tensor: ...

    def mapped(self, staged: Tensor) -> Tensor | None:
        """Return a part of a staging buffer as the device's kernels can read it in place, if they can."""

    def copy(self, source: Tensor, destination: Tensor) -> None:
        """Queue a copy, with any cast, on the copy stream."""

    def record(self, stream: Stream) -> Any: ...

    def wait(self, stream: Stream, event: Any) -> None:
        """Hold back what `stream` is given from now on until the event has passed."""

    def timed_wait(self, event: Any) -> Callable[[], float]:
        """Hold back the arithmetic as `wait` does. The result tells for how many seconds, once that is past."""

    def host_wait(self, event: Any) -> None: ...

    def enter_thread(self) -> None:
        """Prepare the calling thread for queueing copies."""

    def annotated(self, label: str) -> AbstractContextManager[Any]:
        """A named range for a profiler."""


class InOrderBackend:
    """Serves a device that does its work in the order given, as a CPU does, so that there is nothing to wait for."""

    is_asynchronous = False

    def __init__(self, is_host: bool) -> None:
        self.is_threadsafe = self.is_host = is_host

    def staging_buffer(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8)

    def mapped(self, staged: Tensor) -> Tensor | None:
        return staged if self.is_host else None

    def copy(self, source: Tensor, destination: Tensor) -> None:
        destination.copy_(source)

    def record(self, stream: Stream) -> None:
        return None

    def wait(self, stream: Stream, event: None) -> None:
        return None

    def timed_wait(self, event: None) -> Callable[[], float]:
        return lambda: 0.0

    def host_wait(self, event: None) -> None:
        return None

    def enter_thread(self) -> None:
        return None

    def annotated(self, label: str) -> AbstractContextManager[Any]:
        return nullcontext()


class CudaBackend:
    is_threadsafe = is_asynchronous = True
    is_host = False

    def __init__(self, device: torch.device, nvtx: bool) -> None:
        self.device = device
        self.nvtx = nvtx
        self.streams = {"compute": torch.cuda.current_stream(device), "copy": torch.cuda.Stream(device)}

    def staging_buffer(self, nbytes: int) -> Tensor:
        return pinned.pinned_bytes(nbytes, self.device)

    def mapped(self, staged: Tensor) -> Tensor | None:
        return pinned.seen_from(self.device, staged) if passes(pinned.IN_PLACE, self.device, torch.float32) else None

    def copy(self, source: Tensor, destination: Tensor) -> None:
        with torch.cuda.stream(self.streams["copy"]):
            destination.copy_(source, non_blocking=True)

    def record(self, stream: Stream) -> torch.cuda.Event:
        return self.streams[stream].record_event()

    def wait(self, stream: Stream, event: torch.cuda.Event) -> None:
        self.streams[stream].wait_event(event)

    def timed_wait(self, event: torch.cuda.Event) -> Callable[[], float]:
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        before.record(self.streams["compute"])
        self.wait("compute", event)
        after.record(self.streams["compute"])
        return lambda: before.elapsed_time(after) / 1000 if after.query() else 0.0

    def host_wait(self, event: torch.cuda.Event) -> None:
        event.synchronize()

    def enter_thread(self) -> None:
        torch.cuda.set_device(self.device)  # A new thread would open a context on the first GPU, from every rank.

    def annotated(self, label: str) -> AbstractContextManager[Any]:
        return torch.cuda.nvtx.range(label) if self.nvtx else nullcontext()


def backend_for(device: torch.device, nvtx: bool = False) -> Backend:
    return CudaBackend(device, nvtx) if device.type == "cuda" else InOrderBackend(is_host=device.type == "cpu")
