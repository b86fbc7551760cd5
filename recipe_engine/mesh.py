"""Where a run computes, and in what precision."""

import os
import resource
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from recipe_engine.errors import RecipeError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
AXES = ("dp_replicate_size", "dp_shard_size", "tp_size", "pp_size", "cp_size", "ep_size")


@dataclass(frozen=True)
class Mesh:
    device: torch.device
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        """The type of the arithmetic and of frozen weights. Trainable weights stay in fp32."""
        return DTYPES[self.precision]

    @property
    def axis_sizes(self) -> dict[str, int]:
        return dict.fromkeys(AXES, 1)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.dtype is torch.float32:
            return nullcontext()
        # The cache would hold a second copy of every weight that it has seen.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def peak_memory_gib(self) -> float:
        """Of the device on a GPU, else of the process."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) / 2**30
        if self.device.type == "mps":
            return torch.mps.driver_allocated_memory() / 2**30
        # On Linux, getrusage also counts the peak of the process that started this one.
        if sys.platform == "linux" and (found := Path("/proc/self/status").read_text().partition("VmHWM:")[2]):
            return int(found.split()[0]) / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def sent_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From memory that is not pinned, a copy to a GPU would wait for all the work queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def arithmetic_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The type in which a matmul of this tensor would run here."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def choose_mesh(device_name: str, precision: str) -> Mesh:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise RecipeError("This version trains in one process, and WORLD_SIZE asks for several. Start it alone.")
    device = _choose_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if precision == "auto":
        precision = _choose_precision(device)
    return Mesh(device, precision)


def _choose_device(name: str) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    chosen = {"auto": present[0], "cuda": "cuda:0"}.get(name, name)
    if chosen not in present:
        raise RecipeError(f"device is {name}, but this machine has only {', '.join(present)}. Use --device auto.")
    return torch.device(chosen)


def _choose_precision(device: torch.device) -> str:
    if device.type != "cuda":
        # Most CPUs emulate bf16, ten or more times slower than they run fp32.
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
