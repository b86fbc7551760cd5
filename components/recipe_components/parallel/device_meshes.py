"""The run's mesh in the forms that FSDP2 and DTensor take."""

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from recipe_engine import Mesh
from recipe_engine.mesh import DATA

# Ranks that share out tokens hold the same weights, so they may as well share those out too.
SHARD = ("dp_shard", "cp")


def shard_and_tensor_mesh(mesh: Mesh) -> DeviceMesh:
    (own,) = (line for line in mesh.lines(*SHARD, "tp") if mesh.ranks.rank in line)
    grid, groups = torch.tensor(own).view(-1, mesh.size("tp")), [mesh.group(*SHARD), mesh.group("tp")]
    return DeviceMesh.from_group(groups, mesh.device.type, grid, mesh_dim_names=("shard", "tp"))


def expert_lines(mesh: Mesh) -> tuple[list[list[int]], list[list[int]]]:
    """The sets of ranks that share the experts out, and the sets that hold the same experts."""
    grid = np.array(mesh.lines(*DATA, "cp")).reshape(mesh.size("pp", "tp"), -1, mesh.size("ep"))
    return grid.reshape(-1, grid.shape[2]).tolist(), grid.swapaxes(1, 2).reshape(-1, grid.shape[1]).tolist()
