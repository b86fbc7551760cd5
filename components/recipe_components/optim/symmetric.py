"""The two products of a Newton-Schulz step whose results are symmetric, and the choice of a kernel for them."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from recipe_components.trials import Trial, drawn, passes

# With fewer rows, the tiles on the diagonal leave little to save, and Triton's slower launch outweighs it.
FEWEST_ROWS = 1024
# Triton loads whole vectors only where it knows the strides to be multiples of this.
_ALIGNMENT = 16
_MOST_IN_A_BATCH = 65_535  # CUDA's limit on the grid's third axis.


class Products(NamedTuple):
    """One way to work out the products, for batches of matrices.

    Attributes:
        gram: X @ X.mT.
        quadratic: b * G + c * G @ G, from a symmetric G, b and c.
    """

    gram: Callable[[Tensor], Tensor]
    quadratic: Callable[[Tensor, float, float], Tensor]


PLAIN = Products(lambda wide: wide @ wide.mT, lambda gram, b, c: torch.baddbmm(gram, gram, gram, beta=b, alpha=c))


def mirrored() -> Products:
    """Return the Triton kernel's products, which take about half the arithmetic."""
    from recipe_components.optim import symmetric_kernel

    return Products(symmetric_kernel.gram, symmetric_kernel.quadratic)


def products_for(wide: Tensor) -> Products:
    """Choose the kernel for (batch, rows, columns) of a size where it can win, if it passes its trial."""
    batch, rows, columns = wide.shape
    is_large = rows >= FEWEST_ROWS and rows % _ALIGNMENT == columns % _ALIGNMENT == 0
    is_in_reach = rows * columns < 2**31 and batch <= _MOST_IN_A_BATCH
    return mirrored() if is_large and is_in_reach and passes(NEWTON_SCHULZ, wide.device, wide.dtype) else PLAIN


def _suits(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda" or not torch.version.cuda or dtype not in (torch.bfloat16, torch.float16):
        return False
    return find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (8, 0)


def _inputs(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Both layouts, since each is compiled apart. The matrices end inside a tile, and their rows have length 1."""
    wide, tall = drawn([(2, 272, 400), (2, 400, 272)], device, dtype)
    return [wide / 20, (tall / 20).mT]


def _tried(products: Products, *batches: Tensor) -> list[Tensor]:
    grams = [products.gram(batch) for batch in batches]
    return [*grams, products.quadratic(grams[0], 0.75, 0.5)]


NEWTON_SCHULZ = Trial(
    "Newton-Schulz's symmetric product",
    fast=lambda *batches: _tried(mirrored(), *batches),
    plain=lambda *batches: _tried(PLAIN, *batches),
    inputs=_inputs,
    suits=_suits,
)
