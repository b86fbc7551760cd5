"""Matrix products that go to the faster of a CPU's two libraries. torch gives fp32 to MKL, and 16 bits to oneDNN."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# oneDNN generates code for each new shape, which takes about 2 ms. A small product does not repay that.
FEWEST_MULTIPLICATIONS = 2**23
# Where fewer terms go into each sum, the time goes to writing the result, which only torch's own call can do in place.
FEWEST_TERMS = 128

_CPU_INFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class CpuMatmuls:
    """How a CPU multiplies. The defaults are torch's own way.

    Attributes:
        by_onednn: Large products in fp32 go to oneDNN.
        batches_in_fp32: Attention's small products are in fp32. In 16 bits they would go to oneDNN, whose code for
            their hundreds of shapes costs as much time as it saves.
    """

    by_onednn: bool = False
    batches_in_fp32: bool = False


_chosen = [CpuMatmuls()]


@cache
def is_onednn_faster() -> bool:
    """MKL uses AVX-512 only on Intel's processors, so on AMD's it gets half of what they can do."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_wide = has_both and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_wide and _CPU_INFO.exists() and "AuthenticAMD" in _CPU_INFO.read_text()


@contextmanager
def multiplying(way: CpuMatmuls) -> Iterator[None]:
    _chosen.append(way)
    try:
        yield
    finally:
        _chosen.pop()


def limit_kept_shapes(count: int) -> None:
    """oneDNN and torch's wrapper of it read these at their first use. By default the code would grow to 0.5 GiB."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(2 * count))  # A shape takes two entries.
    os.environ.setdefault("LRU_CACHE_CAPACITY", str(count))


def dtype_for_batches(tensor: Tensor) -> torch.dtype:
    return torch.float32 if _chosen[-1].batches_in_fp32 and tensor.is_cpu and tensor.itemsize == 2 else tensor.dtype


def _is_for_onednn(rows: Tensor, matrix: Tensor) -> bool:
    """Decide by types and shapes alone, so that a swapped or recomputed layer rounds as a resident one does."""
    is_plain = _chosen[-1].by_onednn and type(rows) is Tensor and rows.is_cpu
    if not (is_plain and rows.dtype is matrix.dtype is torch.float32):
        return False
    is_large = rows.shape[:-1].numel() * matrix.numel() >= FEWEST_MULTIPLICATIONS and rows.shape[-1] >= FEWEST_TERMS
    return is_large and not torch.is_autocast_enabled("cpu")


def _by_onednn(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # With any other strides it would take its reference loops, which are a thousand times slower.
    is_dense = weight.is_contiguous() or weight.T.is_contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, weight if is_dense else weight.contiguous(), bias, "none", [], "")


def product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two matrices, outside autograd."""
    return _by_onednn(left, right.T) if _is_for_onednn(left, right) else left @ right


def thin_product(wide: Tensor, thin: Tensor) -> Tensor:
    """Return `wide.T @ thin`. That order is a third faster in MKL, but oneDNN would copy the wide one to turn it."""
    return _by_onednn(thin.T, wide.T).T if _is_for_onednn(thin.T, wide) else wide.T @ thin


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add in place, outside autograd. The total may be of a wider type."""
    if left.dtype is total.dtype and not _is_for_onednn(left, right):
        return total.addmm_(left, right)
    return total.add_(product(left, right))


def sum_of_products(thin: tuple[Tensor, Tensor], wide: tuple[Tensor, Tensor]) -> Tensor:
    """oneDNN cannot add to a tensor that is there, so with it the wide product comes first."""
    first, second = (wide, thin) if _is_for_onednn(*wide) else (thin, wide)
    return add_product(product(*first), *second)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _is_for_onednn(inputs, weight):
        return F.linear(inputs, weight, bias)
    return once_saved(_LinearGradients.apply(inputs, weight, bias), partial(_by_onednn, inputs, weight, bias))


def hollow_output(inputs: Tensor, width: int) -> Tensor:
    """Return what an autograd function gives to `once_saved`: a layer's output in shape only."""
    return inputs.new_empty_strided((*inputs.shape[:-1], width), [0] * inputs.ndim)


def once_saved(hollow: Tensor, compute: Callable[[], Tensor]) -> Tensor:
    """Compute the value of an autograd function that has only saved its tensors.

    Recomputation stops at the last tensor that is saved, and so skips the product of a block's last layer.
    """
    return _Filled.apply(hollow, compute)


class _Filled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hollow: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        # No view, since autograd would not let the model change that in place.
        return torch.ops.aten._unsafe_view.default(compute(), hollow.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _LinearGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)
        return hollow_output(inputs, len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), rows = ctx.saved_tensors, gradient.reshape(-1, gradient.shape[-1])
        return (
            None if weight is None else linear(gradient, weight.T),
            None if inputs is None else linear(rows.T, inputs.reshape(len(rows), -1).T),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )
