"""The few entries that a rank sends of a tensor, in as few bits as they need."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class MessageForm(NamedTuple):
    """All ranks know it, so a message holds only the positions, and then the values or their codes and a table.

    Attributes:
        kept: The entries of each of `chunks` chunks, which have `length` each.
        bins: The number of codes, or None to send values in fp32.
        spread: How many standard deviations the bins cover together.
    """

    chunks: int
    length: int
    kept: int
    bins: int | None
    spread: float

    @property
    def sizes(self) -> list[int]:
        """The sizes of a message's parts, in bytes."""
        count = self.chunks * self.kept
        positions, codes = (math.ceil(count * _bits_for(choices) / 8) for choices in (self.length, self.bins or 1))
        return [positions, codes, 4 * (self.bins or count)]

    def write(self, positions: Tensor, values: Tensor) -> Tensor:
        codes, numbers = _quantized(values.flatten(), self.bins, self.spread) if self.bins else (positions, values)
        packed = _packed(positions, _bits_for(self.length)), _packed(codes, _bits_for(self.bins or 1))
        return torch.cat([*packed, numbers.flatten().view(torch.uint8)])

    def read(self, message: Tensor) -> tuple[Tensor, Tensor]:
        """The positions and the values, with a row for each chunk."""
        count = self.chunks * self.kept
        positions, codes, numbers = message.split(self.sizes)
        values = numbers.clone().view(torch.float32)  # A copy, because floats must start at a multiple of four.
        if self.bins:
            values = values[_unpacked(codes, _bits_for(self.bins), count)]
        return _unpacked(positions, _bits_for(self.length), count).view(self.chunks, -1), values.view(self.chunks, -1)


def _quantized(values: Tensor, bins: int, spread: float) -> tuple[Tensor, Tensor]:
    """Codes of even bins around the mean, and for each code the mean of the values that have it."""
    mean = values.mean()
    centred = values - mean
    width = spread * torch.linalg.vector_norm(centred) / math.sqrt(max(len(values) - 1, 1)) / bins
    width = torch.where(width.isfinite() & (width > 0), width, 1)
    codes = (centred / width + bins // 2).round().nan_to_num(0).clamp(0, bins - 1).long()
    return codes, _means_by_code(centred, codes, bins).to(values.device) + mean


def _means_by_code(values: Tensor, codes: Tensor, bins: int) -> Tensor:
    """Sum in integers, because a GPU adds in an order that varies. A Mac's has no type that is wide enough."""
    values, codes = (own.cpu() if own.is_mps else own for own in (values, codes))
    unit = values.abs().max().double().clamp(min=1e-200) / 2 ** (62 - len(values).bit_length())
    amounts = (values.double() / unit).round().nan_to_num(0).long(), torch.ones_like(codes)
    sums, counts = (codes.new_zeros(bins).scatter_add_(0, codes, own) for own in amounts)
    return (sums.double() * unit / counts.clamp(min=1)).float()


def _bits_for(choices: int) -> int:
    return (choices - 1).bit_length()


def _packed(numbers: Tensor, width: int) -> Tensor:
    bits = (numbers.reshape(-1, 1).int() >> _places(width, numbers) & 1).flatten()
    return (
        (F.pad(bits, (0, -len(bits) % 8)).view(math.ceil(len(bits) / 8), 8) << _places(8, numbers))
        .sum(1)
        .to(torch.uint8)
    )


def _unpacked(octets: Tensor, width: int, count: int) -> Tensor:
    bits = (octets[:, None].int() >> _places(8, octets) & 1).flatten()[: count * width]
    return (bits.view(count, width) << _places(width, octets)).sum(1)


def _places(count: int, beside: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=beside.device)
