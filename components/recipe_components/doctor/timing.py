"""Measures the rates of the device's arithmetic and memory, of the bus and of the disk."""

import fcntl
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

import torch

from recipe_components.doctor.checks import Check, NotAvailable
from recipe_components.doctor.runs import TinyRuns, require_precision
from recipe_components.models.matmul import CpuMatmuls, is_onednn_faster, multiplying, product
from recipe_engine import Mesh
from recipe_engine.mesh import DTYPES

# Each rate is a mean over so long. The best of many short tries would be more than a run ever gets.
SECONDS = 0.5
# Larger than any cache of a processor.
NBYTES = 2**28
_LARGEST_SIDE = 8192
_PIECE_BYTES = 2**24


class Timings:
    """Each measurement is a check too, since any of them may fail.

    Attributes:
        found: The fields of `Rates` so far.
    """

    def __init__(self, mesh: Mesh, runs: TinyRuns) -> None:
        self.device, self.runs = mesh.device, runs
        self.found: dict[str, Any] = {"matmul_flops": {}}

    @property
    def is_enough_for_a_plan(self) -> bool:
        return {"memory_bytes", "seconds_per_block"} <= self.found.keys()

    def checks(self) -> Iterator[tuple[str, Check]]:
        for precision in DTYPES:
            yield f"matmul rate in {precision}", partial(self._matmul, precision)
        yield "memory rate", self._memory
        yield "bus rate", self._bus
        yield "disk rate", self._disk
        yield "host overhead", self._host

    @multiplying(CpuMatmuls(by_onednn=is_onednn_faster()))
    def _matmul(self, precision: str) -> str:
        """The matrices grow until they keep the device busy. A CPU that emulates 16 bits is busy with small ones."""
        require_precision(self.device, precision)
        side = 128
        while True:
            left, right = torch.randn(2, side, side, device=self.device).to(DTYPES[precision])
            multiply = partial(product, left, right.T)
            if side == _LARGEST_SIDE or self._seconds_of(multiply, 0) > SECONDS / 25:
                break
            side *= 2
        rate = self.found["matmul_flops"][precision] = 2 * side**3 / self._seconds_of(multiply, SECONDS)
        return f"{rate / 1e12:.3g} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:.3g} GFLOP/s"

    def _memory(self) -> str:
        source, destination = torch.ones(2, NBYTES // 4, device=self.device)
        seconds = self._seconds_of(partial(torch.mul, source, 2, out=destination), SECONDS)
        rate = self._note("memory_bytes", 2 * NBYTES / seconds)
        if self.device.type != "cpu":
            return rate
        return f"{rate}, and {self._note('new_memory_bytes', _PIECE_BYTES / self._seconds_of(_touch, SECONDS))} if new"

    def _bus(self) -> str:
        if self.device.type != "cuda":
            raise NotAvailable("the device shares the host's memory")
        host = torch.ones(NBYTES, dtype=torch.uint8).pin_memory()
        device = torch.empty_like(host, device=self.device)
        up, down = (
            self._note(name, NBYTES / self._seconds_of(partial(to.copy_, source, non_blocking=True), SECONDS))
            for name, to, source in [("to_device_bytes", device, host), ("to_host_bytes", host, device)]
        )
        return f"{up} to the device, {down} to the host"

    def _disk(self) -> str:
        """Time the current folder's disk, where runs go. The folder for temporary files is often in memory."""
        piece, written = bytearray(os.urandom(_PIECE_BYTES)), 0
        try:
            with tempfile.TemporaryFile(buffering=0, dir=".") as file:
                if sys.platform == "darwin":
                    fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
                started = perf_counter()
                while not written or (written < 4 * NBYTES and perf_counter() - started < 2 * SECONDS):
                    written += file.write(piece)
                    os.fsync(file.fileno())
                writing = self._note("disk_write_bytes", written / (perf_counter() - started))
                if sys.platform == "linux":  # Or the page cache would answer.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                file.seek(0)
                started = perf_counter()
                while file.readinto(piece):
                    pass
                return f"{self._note('disk_read_bytes', written / (perf_counter() - started))} read, {writing} written"
        except OSError as error:
            raise NotAvailable(f"the current folder cannot be written to ({error.strerror})") from error

    def _host(self) -> str:
        seconds = self.found["seconds_per_block"] = self.runs.seconds_per_block()
        return f"{seconds * 1e3:.2f} ms for each block of a micro-batch"

    def _note(self, name: str, bytes_per_second: float) -> str:
        self.found[name] = bytes_per_second
        return f"{bytes_per_second / 1e9:,.{0 if bytes_per_second >= 1e11 else 2}f} GB/s"

    def _seconds_of(self, work: Callable[[], object], window: float) -> float:
        """Return the mean time of one call, over as many as fill the window."""

        def timed(calls: int) -> float:
            started = perf_counter()
            for _ in range(calls):
                work()
            torch.get_device_module(self.device).synchronize()
            return (perf_counter() - started) / calls

        timed(1)  # It loads the kernel, and waits for what was queued before.
        once = timed(1)
        return timed(calls) if (calls := int(window / once)) > 1 else once


def _touch() -> None:
    """Write to memory that the system has yet to hand over, page by page."""
    torch.frombuffer(mmap.mmap(-1, _PIECE_BYTES, mmap.MAP_PRIVATE), dtype=torch.uint8).fill_(1)
