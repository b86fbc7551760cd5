"""What glibc does with freed memory. With any other C library, nothing here has an effect."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from recipe_components.models.page_pool import release_spare_pages

_LIBRARY = ctypes.CDLL(None) if sys.platform == "linux" else None
_GLIBC = _LIBRARY if hasattr(_LIBRARY, "malloc_trim") else None

# The values of M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_MMAP_MAX.
_SETTINGS = (-1, -3, -4)
_POLICIES = {
    # No page of a tensor costs a fault, but holes in the heap count as the process's memory.
    "keep": (-1, 2**25, 0),
    # Every tensor is mapped on its own, so the process's memory is just what is in use.
    "return": (2**17, 2**17, 2**16),
    # Where glibc's own rule arrives once it has seen large tensors.
    "usual": (2**26, 2**25, 2**16),
}
_in_force = ["usual"]


def treat_freed_memory(policy: Literal["keep", "return", "usual"]) -> None:
    _in_force[:] = [policy]
    if _GLIBC:
        for setting, value in zip(_SETTINGS, _POLICIES[policy], strict=True):
            _GLIBC.mallopt(setting, value)
    if policy != "keep":
        trim_heap()


@contextmanager
def heap_policy_kept() -> Iterator[None]:
    """Undo what the building of a model has set, also if no training follows and ends it."""
    before: Any = _in_force[0]
    try:
        yield
    finally:
        if _in_force[0] != before:
            treat_freed_memory(before)


def trim_heap() -> None:
    """Hand back the holes in the middle of the heap too, which glibc never does by itself, and the pool's pages."""
    release_spare_pages()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
