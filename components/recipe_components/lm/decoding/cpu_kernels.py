"""Faster linear layers and attention for a step of decoding, in fp32 on an x86 CPU. They need a C++ compiler."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from recipe_components.models.matmul import is_onednn_faster
from recipe_components.models.page_pool import COMPILER, can_build
from recipe_components.trials import Trial, drawn

_FLAGS = ("-std=c++17", "-O2", "-mavx2", "-mfma", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
_HEAD_SIZE_STEP = 32


@cache
def _library() -> ctypes.CDLL:
    """Compile the kernels, which takes a second."""
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(__file__).with_suffix(".cpp"), Path(folder, "cpu_kernels.so")
        result = subprocess.run([COMPILER, *_FLAGS, source, f"-o{target}"], capture_output=True, text=True, check=False)
        if result.returncode:
            raise OSError(result.stderr.strip())
        library = ctypes.CDLL(str(target))
    address, size = ctypes.c_void_p, ctypes.c_longlong
    library.linear.argtypes = [*[address] * 3, *[size] * 3, ctypes.c_int]
    library.attend.argtypes = [*[address] * 5, *[size] * 7, ctypes.c_float, ctypes.c_int]
    return library


def _are_plain(*tensors: Tensor) -> bool:
    return all(own.is_cpu and own.dtype is torch.float32 for own in tensors) and not torch.is_autocast_enabled("cpu")


@cache
def _few_rows() -> range:
    """MKL is as fast for a single row. On Intel's processors it has vectors twice as wide, which many rows repay."""
    is_mkl_wide = torch.backends.cpu.get_cpu_capability() == "AVX512" and not is_onednn_faster()
    return range(2, 17 if is_mkl_wide else 129)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Do as `F.linear` does, outside autograd."""
    if inputs.shape[:-1].numel() not in _few_rows() or not _are_plain(inputs, weight):
        return F.linear(inputs, weight, bias)
    output = _PRODUCT(inputs, weight)
    return output if bias is None else output.add_(bias)


def _product(inputs: Tensor, weight: Tensor) -> Tensor:
    if not (weight.is_contiguous() and weight.shape[1:] == inputs.shape[-1:] and weight.dtype is inputs.dtype):
        return F.linear(inputs, weight)
    inputs, output = inputs.contiguous(), inputs.new_empty(*inputs.shape[:-1], len(weight))
    addresses = inputs.data_ptr(), weight.data_ptr(), output.data_ptr()
    _library().linear(*addresses, inputs.shape[:-1].numel(), *weight.shape, torch.get_num_threads())
    return output


# As an operator, because only then does the placeholder of a swapped weight hand over its values.
_OPERATORS = torch.library.Library("recipe_run", "FRAGMENT")
_OPERATORS.define("product_of_few_rows(Tensor inputs, Tensor weight) -> Tensor")
_OPERATORS.impl("product_of_few_rows", _product, "CPU")
_PRODUCT = torch.ops.recipe_run.product_of_few_rows.default


class CachedKeys(Tensor):
    """Given these, torch's attention uses our kernel, which never reads a row's padding.

    To any other operation they are a plain tensor, so a model that does more with its keys is left to torch.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return (_attention if func is F.scaled_dot_product_attention else func)(*args, **kwargs or {})


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **options: Any
) -> Tensor:
    is_usual = not (args or options.get("dropout_p") or options.get("is_causal")) and _are_plain(query, key, value)
    if not (is_usual and _have_cache_layout(query, key, value) and _is_by_row(attn_mask, key)):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **options)
    (rows, heads, length, size), query = key.shape, query.contiguous()
    mask = torch.ones(rows, length, dtype=torch.bool) if attn_mask is None else attn_mask[:, 0, 0].contiguous()
    output, scale = torch.empty_like(query), size**-0.5 if options.get("scale") is None else options["scale"]
    addresses = [own.data_ptr() for own in (query, key, value, mask, output)]
    sizes = rows, heads, query.numel() // (rows * heads * size), length, size
    _library().attend(*addresses, *sizes, *key.stride()[:2], scale, torch.get_num_threads())
    return output


def _have_cache_layout(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not (query.ndim == key.ndim == 4 and key.shape == value.shape and key.stride() == value.stride()):
        return False
    rows, heads, _, size = key.shape
    fits_query = (len(query), query.shape[3]) == (rows, size) and query.shape[1] % heads == 0
    return fits_query and key.stride()[2:] == (size, 1) and size % _HEAD_SIZE_STEP == 0


def _is_by_row(mask: Tensor | None, key: Tensor) -> bool:
    """Tell whether all heads and queries of a row see the same keys."""
    if mask is None:
        return True
    fits = mask.dtype is torch.bool and mask.ndim == 4 and (len(mask), mask.shape[3]) == (len(key), key.shape[2])
    return fits and all(mask.shape[axis] == 1 or mask.stride(axis) == 0 for axis in (1, 2))


def _inputs(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    shapes = [(11, 1100), (20, 1100), (3, 2, 2, 64), (3, 2, 9, 64), (3, 2, 9, 64)]
    return [*drawn(shapes, device, dtype), (torch.arange(9) >= torch.tensor([[0], [4], [8]]))[:, None, None]]


def _suits(device: torch.device, dtype: torch.dtype) -> bool:
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and dtype is torch.float32 and has_avx2 and can_build()


DECODING = Trial(
    "the CPU's code for decoding",
    lambda inputs, weight, *others: (linear(inputs, weight), _attention(*others)),
    lambda inputs, weight, *others: (F.linear(inputs, weight), F.scaled_dot_product_attention(*others)),
    _inputs,
    _suits,
)
