"""Tensors of which each rank holds a part: where that part lies, and how it is read without the rest."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recipe_components.storage.tensor_files import Computed, StoredTensor, bytes_of
from recipe_engine.mesh import is_sharded, local_part

Region = tuple[slice, ...]


def region_of(tensor: Any) -> Region:
    """Return where this rank's part lies in the whole tensor."""
    region = [slice(0, size) for size in tensor.shape]
    # Where two cut one dimension, tensor parallelism has cut first, and its axis is the last.
    for axis, placement in reversed(list(enumerate(tensor.placements if is_sharded(tensor) else ()))):
        if (dimension := getattr(placement, "dim", None)) is not None:
            whole, mesh = region[dimension], tensor.device_mesh
            size = math.ceil((whole.stop - whole.start) / mesh.size(axis))
            start = min(whole.start + size * mesh.get_local_rank(axis), whole.stop)
            region[dimension] = slice(start, min(start + size, whole.stop))
    return tuple(region)


def sharded_like(model_tensor: Tensor, value: Tensor | StoredTensor, **form: Any) -> Tensor:
    """Return this rank's part of a whole value, laid out as that tensor is."""
    tensor = torch.empty_like(model_tensor, **form)
    local_part(tensor).copy_(read_region(value, region_of(tensor)))
    return tensor


def read_region(value: Tensor | StoredTensor, region: Region) -> Tensor:
    if isinstance(value, Tensor):
        return value[region]
    if isinstance(value.file, _Patchwork):
        return value.file.read_region(region)
    cut = [dimension for dimension, size in enumerate(value.shape) if _length(region[dimension]) < size]
    if not cut or value.scale or isinstance(value.file, Computed):
        return value.read()[region]
    result = torch.empty([_length(part) for part in region], dtype=value.dtype)
    strides = [math.prod(value.shape[dimension + 1 :]) * value.dtype.itemsize for dimension in range(cut[-1] + 1)]
    run = _length(region[cut[-1]]) * strides[-1]
    rows = itertools.product(*(range(part.start, part.stop) for part in region[: cut[-1]]), [region[cut[-1]].start])
    if result.numel():
        buffer = bytes_of(result)
        for number, index in enumerate(rows):
            offset = value.offset + sum(place * stride for place, stride in zip(index, strides, strict=True))
            value.file.read_into(offset, buffer[number * run : (number + 1) * run])
    return result


class Patch(NamedTuple):
    """One rank's part of a tensor, in a file."""

    stored: StoredTensor
    whole_shape: Sequence[int]
    start: Sequence[int]


def patched_together(patches: Sequence[Patch]) -> StoredTensor | None:
    """The whole tensor, or None if parts of it are missing."""
    dtype, shape = patches[0].stored.dtype, tuple(patches[0].whole_shape)
    distinct = list({tuple(patch.start): patch for patch in patches if patch.stored.numel()}.values())
    is_whole = sum(patch.stored.numel() for patch in distinct) == math.prod(shape)
    return StoredTensor(_Patchwork(distinct, dtype, shape), 0, dtype, shape) if is_whole else None


class _Patchwork(Computed):
    def __init__(self, patches: list[Patch], dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        super().__init__(lambda: self.read_region(tuple(slice(0, size) for size in shape)), dtype)
        self.patches = patches

    def read_region(self, region: Region) -> Tensor:
        result = torch.empty([_length(part) for part in region], dtype=self.dtype)
        for patch in self.patches:
            sides = zip(region, patch.start, patch.stored.shape, strict=True)
            common = [slice(max(part.start, start), min(part.stop, start + size)) for part, start, size in sides]
            if all(_length(part) > 0 for part in common):
                in_result = _shifted(common, [part.start for part in region])
                result[in_result] = read_region(patch.stored, _shifted(common, patch.start))
        return result


def _length(part: slice) -> int:
    return part.stop - part.start


def _shifted(region: Sequence[slice], origin: Sequence[int]) -> Region:
    return tuple(slice(part.start - start, part.stop - start) for part, start in zip(region, origin, strict=True))


@contextmanager
def whole_for_setting(model: nn.Module, names: Sequence[str], device: torch.device) -> Iterator[None]:
    """Make these parameters plain, unset tensors for a while. Every rank sets them alike, and then keeps its part."""
    places = [(model.get_submodule(owner), name) for owner, _, name in (name.rpartition(".") for name in names)]
    shards = {place: shard for place in places if is_sharded(shard := place[0]._parameters[place[1]])}
    for (module, name), shard in shards.items():
        assert shard is not None
        module._parameters[name] = nn.Parameter(torch.full(shard.shape, torch.nan, dtype=shard.dtype, device=device))
    yield
    for (module, name), shard in shards.items():
        local_part(shard).copy_(getattr(module, name).detach()[region_of(shard)])
        module._parameters[name] = shard
