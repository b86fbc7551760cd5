"""A Triton kernel for a matrix times its own transpose. It works out the tiles of one triangle, and mirrors them.

Importing this module needs Triton, which comes with torch's CUDA builds for Linux.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Fixed, because settings chosen by timing would change from run to run, and the rounding with them.
# They take 96 KiB of shared memory at most, which every card since Ampere has.
TILES = {"SIDE": 128, "DEPTH": 64}
LAUNCH = {"num_warps": 4, "num_stages": 3}


def gram(matrices: Tensor) -> Tensor:
    """Return X @ X.mT for each X of (batch, rows, columns)."""
    return _launch(matrices, 0.0, 1.0, adds_input=False)


def quadratic(symmetric: Tensor, linear: float, square: float) -> Tensor:
    """Return linear * G + square * G @ G for each G of a batch of symmetric matrices."""
    return _launch(symmetric, linear, square, adds_input=True)


def _launch(matrices: Tensor, linear: float, square: float, adds_input: bool) -> Tensor:
    batch, rows, columns = matrices.shape
    result = matrices.new_empty(batch, rows, rows)
    tiles = triton.cdiv(rows, TILES["SIDE"])
    with torch.cuda.device_of(matrices):  # Triton launches on the current device, wherever the tensors are.
        times_transpose[tiles, tiles, batch](
            matrices, result, rows, columns, *matrices.stride(), linear, square, adds_input, **TILES, **LAUNCH
        )
    return result


@triton.jit
def times_transpose(  # type: ignore[no-untyped-def]  # Triton takes an annotation as an order to cast.
    source,
    result,
    rows,
    columns,
    batch_stride,
    row_stride,
    column_stride,
    linear,
    square,
    ADDS_INPUT: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
):
    tile_column, tile_row = tl.program_id(0), tl.program_id(1)
    if tile_column <= tile_row:
        # A batch may have more than 2**31 elements, though no matrix does.
        member = tl.program_id(2).to(tl.int64)
        matrix, product = source + member * batch_stride, result + member * rows * rows
        down, across = tile_row * SIDE + tl.arange(0, SIDE), tile_column * SIDE + tl.arange(0, SIDE)
        inner = tl.arange(0, DEPTH)
        # Rows past the last wrap around, so that the loop needs no mask for them. Their results are never stored.
        left = matrix + (down % rows)[:, None] * row_stride + inner[None, :] * column_stride
        right = matrix + inner[:, None] * column_stride + (across % rows)[None, :] * row_stride
        total = tl.full((SIDE, SIDE), 0.0, tl.float32)
        for start in range(0, columns, DEPTH):
            remaining = columns - start
            left_tile = tl.load(left, mask=inner[None, :] < remaining, other=0.0)
            right_tile = tl.load(right, mask=inner[:, None] < remaining, other=0.0)
            total = tl.dot(left_tile, right_tile, total)
            left += DEPTH * column_stride
            right += DEPTH * column_stride
        inside = (down[:, None] < rows) & (across[None, :] < rows)
        if ADDS_INPUT:
            own = tl.load(matrix + down[:, None] * row_stride + across[None, :] * column_stride, mask=inside, other=0.0)
            total = square * total + linear * own.to(tl.float32)
        rounded = total.to(result.dtype.element_ty)
        tl.store(product + down[:, None] * rows + across[None, :], rounded, mask=inside)
        if tile_column < tile_row:
            mirrored = (across[:, None] < rows) & (down[None, :] < rows)
            tl.store(product + across[:, None] * rows + down[None, :], tl.trans(rounded), mask=mirrored)
