"""Hands freed memory back to the system, which glibc does not do for holes in the middle of its heap."""

import ctypes
import resource
from pathlib import Path

_SLACK_BYTES = 96 * 2**20


class HeapTrimmer:
    """Trims only after the process has grown, because every page that is given back costs a fault when it is reused."""

    def __init__(self) -> None:
        self.malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self.statm = Path("/proc/self/statm")
        self.is_available = self.malloc_trim is not None and self.statm.exists()
        self.level = 0

    def trim_if_grown(self) -> None:
        if not (self.is_available and self.malloc_trim):
            return
        resident = self._resident_bytes()
        if resident > self.level + _SLACK_BYTES:
            self.malloc_trim(0)
            self.level = self._resident_bytes()
        self.level = min(self.level, resident)

    def _resident_bytes(self) -> int:
        return int(self.statm.read_text().split()[1]) * resource.getpagesize()
