"""Checkpoints of compressed-tensors, as llm-compressor writes them, with weights in integers or FP8."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from recipe_components.formats.format import Settings, Tensors, damaged, drop_activation_scales, refusal, stems, taken
from recipe_components.storage.packed import packed_matrix
from recipe_components.storage.tensor_files import StoredTensor
from recipe_engine.extras import import_extra

_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_TYPES = {"int4": torch.int8, "int8": torch.int8, "float8": torch.float8_e4m3fn}


class CompressedTensors:
    """A layer's config group is told by the shapes of its tensors, since `targets` and `ignore` speak of modules."""

    def __init__(self, settings: Settings, model_type: str) -> None:
        if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise refusal("a sparse compressed-tensors model, which cannot be read here")
        if settings.get("transform_config"):
            raise refusal("a compressed-tensors model with transforms, which would have to be applied to activations")
        groups = list((settings.get("config_groups") or {}).values())
        if not all(isinstance(group, dict) for group in groups):
            raise refusal("a compressed-tensors model whose config_groups only name presets")
        layout = settings.get("format")
        self.schemes = [_scheme(own["weights"], own.get("format") or layout) for own in groups if own.get("weights")]
        kinds = " and ".join(sorted({f"{scheme.kind}{scheme.bits}" for scheme in self.schemes}))
        self.name = f"compressed-tensors {kinds}".strip()

    def take(self, tensors: Tensors) -> Tensors:
        _library("quantization")  # If it is missing, that is said now and not in the first step.
        drop_activation_scales(tensors)
        return {
            f"{layer}.weight": self._matrix(tensors, f"{layer}.weight") for layer in stems(tensors, ".weight_scale")
        }

    def _matrix(self, tensors: Tensors, key: str) -> StoredTensor:
        scales, is_packed = tensors.pop(f"{key}_scale"), f"{key}_packed" in tensors
        codes = taken(tensors, f"{key}_packed" if is_packed else key)
        if len(codes.shape) != 2:
            raise refusal(f"a compressed-tensors model in which {key} is quantized, though it is not a matrix")
        rows, columns = taken(tensors, f"{key}_shape", 2).read().tolist() if is_packed else codes.shape
        if not (fitting := [own for own in self.schemes if own.fits(codes, scales, (rows, columns), is_packed)]):
            raise damaged(f"{key} and its scales fit none of the config_groups")
        zeros, groups = tensors.pop(f"{key}_zero_point", None), tensors.pop(f"{key}_g_idx", None)
        scheme = next((own for own in fitting if own.has_zeros == bool(zeros)), fitting[0])
        grid = scheme.grid((rows, columns))
        parts = [codes, replace(scales, shape=grid)]
        if scheme.has_zeros:
            if not zeros:
                raise damaged(f"{key}_zero_point is missing")
            shape = (math.ceil(grid[0] * scheme.bits / 32), grid[1]) if zeros.dtype is torch.int32 else grid
            if zeros.numel() != math.prod(shape):
                raise damaged(f"{key}_zero_point does not fit its scales")
            parts.append(replace(zeros, shape=shape))
        if groups and (numbers := groups.read()).max() >= 0:  # Where columns were never reordered, it is all -1.
            if numbers.shape != (columns,) or numbers.min() < 0 or numbers.max() >= grid[1] or grid[0] != rows:
                raise damaged(f"{key}_g_idx does not give a group for each column")
            parts.append(groups)
        elif scheme.is_reordered and not groups:
            raise damaged(f"{key}_g_idx is missing")
        return packed_matrix(parts, scheme, (rows, columns))


def _scheme(weights: Settings, layout: str | None) -> "_Scheme":
    kind, bits, size = str(weights.get("type", "int")).lower(), weights.get("num_bits", 8), weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if size is None else "group" if size > 0 else "channel")
    if layout not in _LAYOUTS:
        raise refusal(f"a compressed-tensors model in the format {layout or 'dense'}, which cannot be read here")
    if f"{kind}{bits}" not in _TYPES or strategy not in ("tensor", "channel", "group", "block"):
        raise refusal(f"a compressed-tensors model with {kind}{bits} weights by {strategy}, which cannot be read here")
    block = weights.get("block_structure") or ()
    block = tuple(map(int, block.split("x") if isinstance(block, str) else block))
    if (strategy == "group" and (size or 0) <= 0) or (strategy == "block" and (len(block) != 2 or min(block) <= 0)):
        raise damaged(f"a config group does not give the size of a {strategy}")
    sizes = {"group": (size,), "block": block}.get(strategy, ())
    is_reordered = strategy == "group" and weights.get("actorder") in (True, "group", "dynamic")
    return _Scheme(kind, bits, strategy, sizes, not weights.get("symmetric", True), is_reordered)


@dataclass(frozen=True)
class _Scheme:
    """How one config group holds its weights.

    Attributes:
        sizes: The width of a group, or the height and width of a block.
        is_reordered: The columns of a group lie anywhere, and `g_idx` gives each column's group.
    """

    kind: str
    bits: int
    strategy: str
    sizes: tuple[Any, ...]
    has_zeros: bool
    is_reordered: bool

    def grid(self, shape: tuple[int, int]) -> tuple[int, int]:
        """Return the shape of the scales."""
        covers = {"tensor": shape, "channel": (1, shape[1]), "group": (1, *self.sizes), "block": self.sizes}
        height, width = covers[self.strategy]
        return math.ceil(shape[0] / height), math.ceil(shape[1] / width)

    def fits(self, codes: StoredTensor, scales: StoredTensor, shape: tuple[int, int], is_packed: bool) -> bool:
        if is_packed:
            words = shape[0], math.ceil(shape[1] * self.bits / 32)
            has_codes = self.kind == "int" and codes.dtype is torch.int32 and codes.shape == words
        else:
            has_codes = codes.dtype is _TYPES[f"{self.kind}{self.bits}"]
        grid = scales.shape if len(scales.shape) == 2 else (scales.numel(), 1)
        has_whole_groups = self.strategy != "group" or shape[1] % self.sizes[0] == 0
        return has_codes and has_whole_groups and scales.dtype.is_floating_point and grid == self.grid(shape)

    def __call__(
        self, codes: Tensor, scales: Tensor, *more: Tensor, shape: tuple[int, int], dtype: torch.dtype
    ) -> Tensor:
        unpack = _library("compressors.pack_quantized.helpers").unpack_from_int32
        zeros, groups = (more[0], more[1:]) if self.has_zeros else (None, more)
        if codes.dtype is torch.int32:
            codes = unpack(codes, self.bits, shape)
        if zeros is not None and zeros.dtype is torch.int32:
            zeros = unpack(zeros, self.bits, scales.shape, packed_dim=0)
        scheme = self
        if groups:  # The library has dropped g_idx, but it takes a scale for every value as it does one for a row.
            scales, zeros = scales[:, groups[0]], None if zeros is None else zeros[:, groups[0]]
            scheme = replace(self, strategy="channel")
        # It computes in the type of the scales, and bf16 would round the products.
        values = _library("quantization").dequantize(codes, scales.float(), zeros, _arguments(scheme))
        return values.to(dtype).contiguous()


@cache
def _arguments(scheme: _Scheme) -> Any:
    return _library("quantization").QuantizationArgs(
        num_bits=scheme.bits,
        type=scheme.kind,
        strategy=scheme.strategy,
        group_size=scheme.sizes[0] if scheme.strategy == "group" else None,
        block_structure=scheme.sizes if scheme.strategy == "block" else None,
    )


def _library(module: str) -> Any:
    return import_extra(f"compressed_tensors.{module}", "quantization")
