"""What each rank takes of its machine."""

import logging
from time import monotonic
from typing import Any

import psutil
import torch

from recipe_components.diagnostics.base import Diagnostic
from recipe_engine import BaseRecipe
from recipe_engine.errors import first_line
from recipe_engine.extras import import_extra

log = logging.getLogger(__name__)


class MemoryUse(Diagnostic):
    """Write this process's and the machine's memory in GiB, and on a GPU what torch holds and what is free."""

    name = "memory"

    def metrics(self, run: BaseRecipe) -> dict[str, float]:
        machine, device = psutil.virtual_memory(), self.mesh.device
        sizes = {"process": psutil.Process().memory_info().rss, "host_available": machine.available}
        sizes["host_total"] = machine.total
        if device.type == "cuda":
            sizes |= {"allocated": torch.cuda.memory_allocated(device), "reserved": torch.cuda.memory_reserved(device)}
            sizes |= zip(("device_free", "device_total"), torch.cuda.mem_get_info(device), strict=True)
        return {f"{name}_gib": size / 2**30 for name, size in sizes.items()} | {"peak_gib": self.mesh.peak_memory_gib()}


class Energy(Diagnostic):
    """Write the joules of this rank's GPU, by NVML's counter, since the line before and since the process began."""

    name = "energy"
    nvml: Any = None

    def on_start(self, run: BaseRecipe) -> None:
        super().on_start(run)
        if (gpu := _uuid_of(self.mesh.device)) is None:
            return log.warning(f"Energy is read from an NVIDIA GPU, so on {self.mesh.device} none is written.")
        nvml = import_extra("pynvml", "energy")
        try:
            nvml.nvmlInit()
            # Not by number, because CUDA_VISIBLE_DEVICES changes torch's and not NVML's.
            self.handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu}")
            self.first = self.last = nvml.nvmlDeviceGetTotalEnergyConsumption(self.handle)
        except nvml.NVMLError as error:
            return log.warning(f"This GPU's energy cannot be read, so none is written: {first_line(error)}.")
        self.nvml, self.read_at = nvml, monotonic()

    def metrics(self, run: BaseRecipe) -> dict[str, float] | None:
        if not self.nvml:
            return None
        self.clock()
        millijoules, now = self.nvml.nvmlDeviceGetTotalEnergyConsumption(self.handle), monotonic()
        joules, seconds = (millijoules - self.last) / 1000, now - self.read_at
        self.last, self.read_at = millijoules, now
        return {"joules": joules, "watts": joules / seconds, "total_joules": (millijoules - self.first) / 1000}

    def on_close(self, run: BaseRecipe) -> None:
        if self.nvml:
            self.nvml.nvmlShutdown()


def _uuid_of(device: torch.device) -> object | None:
    return torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else None
