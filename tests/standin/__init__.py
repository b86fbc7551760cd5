"""Stand-ins for a CUDA device and for a Mac's, on a CPU build of torch. CONTRIBUTING.md says what they show."""

import ctypes
import os
import sys
from dataclasses import dataclass

from tests.standin import library, waits


@dataclass(frozen=True)
class Kind:
    device: str
    capability: tuple[int, int] | None = None
    memory: int = 16 * 2**30


KINDS = {"cuda": Kind("cuda", (8, 0)), "cuda-no-bf16": Kind("cuda", (7, 5)), "mps": Kind("mps")}
# The name of the stand-in that this process has, if any.
active = None


def install(name):
    """Give this process a stand-in device, for good."""
    global active
    if "torch" in sys.modules:
        raise RuntimeError("A stand-in device must be installed before torch is imported.")
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    kind = KINDS[name]
    if kind.device == "mps":
        sys.modules["triton"] = None  # There is none for a Mac.
    library.load().become(kind.device == "mps", ctypes.c_int64(kind.memory), waits.callback)

    # While torch still reports no device, so that it loads its CPU kernels.
    import bitsandbytes  # noqa: F401

    from tests.standin import modules, operators

    operators.register(kind)
    modules.fill(kind)
    active = name
