"""Sums over a whole parameter, of which a rank may hold only a part."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from recipe_components.storage.shards import region_of
from recipe_engine.mesh import is_sharded


class Whole:
    """Each method takes this rank's part of something of the parameter's shape. All its ranks must call it."""

    def __init__(self, parameter: Any) -> None:
        self.shape, self.region = parameter.shape, region_of(parameter)
        placements = enumerate(parameter.placements if is_sharded(parameter) else ())
        self.groups = [parameter.device_mesh.get_group(axis) for axis, item in placements if hasattr(item, "dim")]

    def sum(self, part: Tensor, dimensions: Sequence[int]) -> Tensor:
        """Sum over these dimensions, which stay with one entry each. With none, sum the whole tensor."""
        own = part.sum(tuple(dimensions), keepdim=True) if dimensions else part
        if not self.groups:
            return own
        summed = {dimension % part.ndim for dimension in dimensions}
        total = own.new_zeros([1 if number in summed else size for number, size in enumerate(self.shape)])
        total[tuple(slice(None) if number in summed else cut for number, cut in enumerate(self.region))] = own
        return self._reduced(total, dist.ReduceOp.SUM)

    def mean(self, part: Tensor) -> Tensor:
        return self._reduced(part.sum(), dist.ReduceOp.SUM) / self.shape.numel()

    def largest(self, part: Tensor) -> Tensor:
        """Return the largest of numbers that are not negative."""
        return self._reduced(part.max() if part.numel() else part.sum(), dist.ReduceOp.MAX)

    def own(self, whole: Tensor) -> Tensor:
        """Cut from a result of `sum` what lines up with this rank's part."""
        return whole[
            tuple(cut if size > 1 else slice(None) for cut, size in zip(self.region, whole.shape, strict=True))
        ]

    def _reduced(self, tensor: Tensor, operation: Any) -> Tensor:
        for group in self.groups:
            dist.all_reduce(tensor, operation, group)
        return tensor
