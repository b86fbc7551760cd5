"""Tells glibc to keep freed memory. By default it maps each large tensor anew, and every page then costs a fault."""

import ctypes
import sys

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4
_KEEPING = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
_USUAL = {_TRIM_THRESHOLD: 64 * 2**20, _MMAP_MAX: 65536}


def keep_freed_memory(keep: bool) -> None:
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    if library is None or not hasattr(library, "malloc_trim"):  # Only glibc has these settings.
        return
    for setting, value in (_KEEPING if keep else _USUAL).items():
        library.mallopt(setting, value)
    if not keep:
        library.malloc_trim(0)
