"""Compiles and loads the C++ part, without importing torch."""

import ctypes
import functools
import hashlib
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
TORCH = Path(find_spec("torch").origin).parent
# Any other build has kernels and hooks of its own for the device.
IS_POSSIBLE = sys.platform == "linux" and not any(
    (TORCH / f"lib/libtorch_{gpu}.so").exists() for gpu in ("cuda", "hip", "xpu")
)


def build():
    """Return the path of the library, which is compiled once for each state of its source and of torch."""
    if not IS_POSSIBLE:
        raise RuntimeError("The stand-in devices need Linux and a CPU build of torch.")
    sources = b"".join(path.read_bytes() for path in (HERE / "backend.h", HERE / "kernels.cpp", TORCH / "version.py"))
    path = HERE / ".build_cache" / f"{hashlib.sha256(sources + bytes(TORCH)).hexdigest()[:16]}.so"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-shared", "-fPIC", f"-I{TORCH}/include"]
            linking = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*compiler, HERE / "kernels.cpp", *linking, "-o", path.with_suffix(".draft")], check=True)
            path.with_suffix(".draft").rename(path)
    return path


@functools.cache
def load():
    library = ctypes.CDLL(build())
    for function in (library.allocated_bytes, library.peak_bytes, library.all_pinned_bytes):
        function.restype = ctypes.c_int64
    library.pin.restype = library.unpin.restype = ctypes.c_bool
    library.pin.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.unpin.argtypes = library.set_default_generator.argtypes = [ctypes.c_void_p]
    library.set_capacity.argtypes = [ctypes.c_int64]
    return library
