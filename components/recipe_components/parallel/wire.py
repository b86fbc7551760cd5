"""Exchanges among some ranks, with a count of what they cost."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from recipe_engine import Mesh

BYTES_SENT = "communication/bytes_sent"


class Wire:
    """The count is of what one rank sends if the ranks form a ring, without the network's own headers."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.size = dist.get_world_size(group)
        self.sent = 0

    def start_sum(self, tensor: Tensor) -> Any:
        self.sent += 2 * tensor.nbytes * (self.size - 1) // self.size
        return dist.all_reduce(tensor, group=self.group, async_op=True)

    def mean(self, tensor: Tensor) -> Tensor:
        total = (tensor / self.size).contiguous()
        self.start_sum(total).wait()
        return total

    def gather(self, tensor: Tensor) -> list[Tensor]:
        self.sent += tensor.nbytes * (self.size - 1)
        everyones = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(everyones, tensor, self.group)
        return everyones

    def take_first(self, tensor: Tensor) -> None:
        self.sent += tensor.nbytes
        dist.broadcast(tensor, group=self.group, group_src=0)

    def take_count(self) -> int:
        """The bytes since it was last taken."""
        count, self.sent = self.sent, 0
        return count


def wire_among_replicas(mesh: Mesh | None) -> Wire | None:
    return Wire(mesh.group("dp_replicate")) if mesh and mesh.size("dp_replicate") > 1 else None
