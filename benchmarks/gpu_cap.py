"""Makes a large GPU behave as a small one."""

import torch
from torch import nn

from recipe_engine import Stage, Transform
from recipe_engine.mesh import Mesh


class GpuCap(Transform):
    stage = Stage.QUANTIZE

    def __init__(self, mesh: Mesh, gib: float) -> None:
        total = torch.cuda.get_device_properties(mesh.device).total_memory
        torch.cuda.set_per_process_memory_fraction(gib * 2**30 / total, mesh.device)

    def apply(self, model: nn.Module) -> nn.Module:
        return model
