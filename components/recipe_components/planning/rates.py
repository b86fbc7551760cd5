"""What `recipe-run doctor` has measured of a device, kept in the user's cache folder."""

import platform
import re
from contextlib import closing, suppress
from datetime import date
from pathlib import Path

import torch
from pydantic import BaseModel, Field, PositiveFloat, ValidationError

from recipe_components.caches.claims import Claims, mark_used
from recipe_components.kernels.kernels import threads_within_quota
from recipe_engine.files import cache_folder, write_atomically


class Rates(BaseModel):
    """Operations or bytes per second. Those that the machine has no use for, or that failed, are missing.

    Attributes:
        matmul_flops: By precision.
        memory_bytes: Read and written together, in the device's own memory.
        new_memory_bytes: Written on a CPU, where each page must first be had from the system.
        seconds_per_block: What the host spends on a block's forward and backward pass, however small the micro-batch.
    """

    matmul_flops: dict[str, PositiveFloat]
    memory_bytes: PositiveFloat
    seconds_per_block: PositiveFloat
    new_memory_bytes: PositiveFloat | None = None
    to_device_bytes: PositiveFloat | None = None
    to_host_bytes: PositiveFloat | None = None
    disk_read_bytes: PositiveFloat | None = None
    disk_write_bytes: PositiveFloat | None = None
    measured_on: date = Field(default_factory=date.today)

    def keep(self, device: torch.device) -> None:
        (path := _path(device)).parent.mkdir(parents=True, exist_ok=True)
        with closing(Claims(path.parent)) as claims:
            claims.add(path.stem)
            write_atomically(path, self.model_dump_json(indent=1))

    @classmethod
    def kept_for(cls, device: torch.device) -> "Rates | None":
        mark_used(path := _path(device))
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):  # For a damaged file, as for none, the remedy is to measure again.
            return None


def device_name(device: torch.device) -> str:
    """Name the kind of device, since the machines of a cluster share one cache folder."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU"
    processor = platform.machine()
    with suppress(OSError):
        found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        processor = found[1] if found else processor
    threads = threads_within_quota()
    return f"{processor}, {threads} thread{'s' if threads > 1 else ''}"


def device_option(device: torch.device) -> str:
    """Spell the device as a recipe or `--device` does, where only a CUDA device has a number."""
    return str(device) if device.type == "cuda" else device.type


def _path(device: torch.device) -> Path:
    return cache_folder("rates") / ("-".join(re.findall(r"[a-z0-9]+", device_name(device).lower())) + ".json")
