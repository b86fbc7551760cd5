"""Has new CPU tensors take over the pages of freed ones, which spares both page faults and holes in the heap.

glibc cannot do that. It returns a tensor's pages to the system, or keeps them in a heap where an aligned tensor does
not fit the hole that its like has left. torch takes another allocator only from C++, built against its own headers.
"""

import ctypes
import logging
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

log = logging.getLogger(__name__)

COMPILER = "c++"
_SOURCE = Path(__file__).with_suffix(".cpp")
_in_use: list[ctypes.CDLL] = []


def can_build() -> bool:
    """Only Linux can move pages to another address."""
    return sys.platform == "linux" and shutil.which(COMPILER) is not None


@cache
def built_pool() -> ctypes.CDLL | None:
    """Compile and install the allocator, which takes two seconds. While it is off, it does what torch's own does."""
    root = Path(torch.__file__).parent
    flags = [
        "-std=c++20",
        "-O1",
        "-shared",
        "-fPIC",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ]
    try:
        with tempfile.TemporaryDirectory() as folder:
            target = Path(folder, "page_pool.so")
            command = [COMPILER, *flags, f"-I{root}/include", str(_SOURCE), f"-L{root}/lib", "-lc10", f"-o{target}"]
            subprocess.run(command, check=True, capture_output=True, text=True)
            library = ctypes.CDLL(str(target))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error.stderr.strip().partition("\n")[0] if isinstance(error, subprocess.CalledProcessError) else error
        log.warning(
            f"The page pool cannot be built ({cause}), so the run is slower and may need more memory than planned. "
            "It needs a C++20 compiler, and a TMPDIR from which programs may be run."
        )
        return None
    library.install()
    return library


@contextmanager
def pages_reused(library: ctypes.CDLL) -> Iterator[None]:
    _in_use.append(library)
    library.turn(True)
    try:
        yield
    finally:
        _in_use.pop()
        library.turn(bool(_in_use))


def release_spare_pages() -> None:
    for library in _in_use:
        library.release()
