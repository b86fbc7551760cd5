"""Quantized matrices as single runs of bytes, codes and scales together, which are read from where their parts lie."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from recipe_components.storage.tensor_files import Computed, StoredTensor
from recipe_engine import OptionError, TrainingError

# A part is viewed in its own type, so it must start at a multiple of that type's size.
_ALIGNMENT = 16


class Unpacks(Protocol):
    """A way in which a matrix is held in bytes."""

    def unpack(self, packed: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor: ...


class Packed(Computed):
    """The medium of a quantized tensor. Reading it gives the true values, and `stored` has the bytes.

    Attributes:
        stored: Flat for a matrix. For a stack of experts, it has a row for each.
    """

    def __init__(self, stored: StoredTensor, packing: Unpacks, shape: tuple[int, ...]) -> None:
        super().__init__(lambda: unpacked(stored.read(), packing, shape, torch.float32), torch.float32)
        self.stored, self.packing = stored, packing


def unpacked(packed: Tensor, packing: Unpacks, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Unpack a matrix, or a stack of them."""
    if len(shape) == 2:
        return packing.unpack(packed, (shape[0], shape[1]), dtype)
    whole = packed.new_empty(shape, dtype=dtype)
    for matrix, own in zip(whole, packed, strict=True):
        matrix.copy_(packing.unpack(own, (shape[1], shape[2]), dtype))
    return whole


def viewed_as(octets: Tensor, dtype: torch.dtype) -> Tensor:
    """View bytes in a type. MPS has no float8, so there such numbers are looked up, and come in fp32."""
    if not (octets.is_mps and dtype.is_floating_point and dtype.itemsize == 1):
        return octets.view(dtype)
    return _every_value(dtype, octets.device).index_select(0, octets.flatten().int()).view(octets.shape)


@cache
def _every_value(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(256, dtype=torch.uint8).view(dtype).float().to(device)


def packed_matrix(parts: Sequence[StoredTensor], decode: Callable[..., Tensor], shape: Sequence[int]) -> StoredTensor:
    """Describe a quantized matrix, which reads as its values in fp32.

    Args:
        decode: Makes the matrix from the parts, in their order, and the keywords `shape` and `dtype`. It holds no
            number of one matrix alone, since one of them serves all the experts of a layer. Those that do the same
            must compare equal.
    """
    return _tensor(_joined(parts), _Parts(tuple((part.dtype, part.shape) for part in parts), decode), shape)


def stacked(matrices: Sequence[StoredTensor]) -> StoredTensor:
    """Make one tensor of the packed matrices of a layer's experts, which must be packed alike."""
    media = [_medium(matrix) for matrix in matrices]
    if len({(own.packing, matrix.shape) for own, matrix in zip(media, matrices, strict=True)}) > 1:
        raise OptionError(
            "", "has experts in one layer that are not all quantized alike. Name the full-precision model."
        )
    rows = replace(_joined([own.stored for own in media]), shape=(len(media), media[0].stored.nbytes))
    return _tensor(rows, media[0].packing, (len(media), *matrices[0].shape))


def concatenated(matrices: Sequence[StoredTensor]) -> StoredTensor:
    """Make one packed matrix of the rows of several, such as an expert's gate and its up projection."""
    decode = _Rows(tuple((_medium(own).packing, own.shape) for own in matrices))
    shape = sum(own.shape[0] for own in matrices), matrices[0].shape[1]
    return packed_matrix([_medium(own).stored for own in matrices], decode, shape)


def transposed(stack: StoredTensor) -> StoredTensor:
    """Return a packed stack with each of its matrices transposed."""
    count, rows, columns = stack.shape
    return _tensor(_medium(stack).stored, _Transposed(_medium(stack).packing), (count, columns, rows))


@dataclass(frozen=True)
class _Transposed:
    packing: Unpacks

    def unpack(self, packed: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        return self.packing.unpack(packed, (shape[1], shape[0]), dtype).T


def _tensor(stored: StoredTensor, packing: Unpacks, shape: Sequence[int]) -> StoredTensor:
    return StoredTensor(Packed(stored, packing, tuple(shape)), 0, torch.float32, tuple(shape))


def _medium(matrix: StoredTensor) -> Packed:
    assert isinstance(matrix.file, Packed)
    return matrix.file


@dataclass(frozen=True)
class _Parts:
    forms: tuple[tuple[torch.dtype, tuple[int, ...]], ...]
    decode: Callable[..., Tensor]

    def unpack(self, packed: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        sizes = [math.prod(own) * kind.itemsize for kind, own in self.forms]
        runs = zip(packed.split([_aligned(size) for size in sizes]), sizes, self.forms, strict=True)
        parts = [viewed_as(run[:size], kind).view(own) for run, size, (kind, own) in runs]
        return self.decode(*parts, shape=shape, dtype=dtype)


@dataclass(frozen=True)
class _Rows:
    packings: tuple[tuple[Unpacks, tuple[int, ...]], ...]

    def __call__(self, *parts: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.cat([unpacked(part, *own, dtype) for part, own in zip(parts, self.packings, strict=True)])


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _joined(parts: Sequence[StoredTensor]) -> StoredTensor:
    medium = _Joined(parts)
    return StoredTensor(medium, 0, torch.uint8, (medium.starts[-1],))


class _Joined:
    """Several tensors end to end, each filled up with zeros."""

    def __init__(self, parts: Sequence[StoredTensor]) -> None:
        self.parts = parts
        self.starts = [0, *accumulate(_aligned(part.nbytes) for part in parts)]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            index = bisect_right(self.starts, offset) - 1
            part, within = self.parts[index], offset - self.starts[index]
            own = buffer[: self.starts[index + 1] - offset]
            count = min(max(part.nbytes - within, 0), len(own))
            part.file.read_into(part.offset + within, own[:count])
            own[count:] = bytes(len(own) - count)
            buffer, offset = buffer[len(own) :], offset + len(own)

    def write(self, offset: int, data: memoryview) -> None:
        raise TrainingError("A quantized weight cannot be changed.")
