"""A tensor as tiles or runs of one size, each of them a row, and optionally in the cosine basis."""

import math
from functools import cache

import torch
from torch import Tensor

from recipe_engine.mesh import sent_to


class Chunks:
    """Nothing is padded: a side is cut into pieces of its largest divisor up to `size`.

    A tensor of three or more dimensions is a matrix of its first by the rest.

    Attributes:
        count: Of the chunks.
        length: Of the entries in each.
    """

    def __init__(self, shape: torch.Size, size: int, use_dct: bool) -> None:
        rows, columns = (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, shape.numel())
        height, width = (next(item for item in range(size, 0, -1) if side % item == 0) for side in (rows, columns))
        self.shape, self.use_dct = shape, use_dct
        self.grid, self.tile = (rows // height, columns // width), (height, width)
        self.count, self.length = math.prod(self.grid), height * width

    def cut(self, tensor: Tensor) -> Tensor:
        tiles = tensor.reshape(self.grid[0], self.tile[0], self.grid[1], self.tile[1]).transpose(1, 2)
        if self.use_dct:
            left, right = (_cosine_basis(side, tensor.device) for side in self.tile)
            tiles = left @ tiles @ right.T
        return tiles.reshape(self.count, self.length)

    def joined(self, rows: Tensor) -> Tensor:
        tiles = rows.view(*self.grid, *self.tile)
        if self.use_dct:
            left, right = (_cosine_basis(side, rows.device) for side in self.tile)
            tiles = left.T @ tiles @ right
        return tiles.transpose(1, 2).reshape(self.shape)


@cache
def _cosine_basis(size: int, device: torch.device) -> Tensor:
    """Orthonormal, so that its transpose inverts it."""
    steps = torch.arange(size, dtype=torch.float64)
    basis = torch.cos(math.pi * steps[:, None] * (2 * steps + 1) / (2 * size)) * math.sqrt(2 / size)
    basis[0] /= math.sqrt(2)
    return sent_to(basis.float(), device)
