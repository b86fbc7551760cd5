"""A matrix as one run of bytes, codes and scales together, by bitsandbytes' own functions."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from recipe_components.formats.bnb import bnb_functions, four_bit_values

_BLOCK, _SCALES_IN_A_BLOCK = 64, 256


@dataclass(frozen=True)
class Packing:
    """The fp32 numbers come first, so that they are aligned wherever the run itself is."""

    kind: Literal["nf4", "fp4", "int8"]
    double_quant: bool

    def pack(self, weight: Tensor) -> Tensor:
        """Pack a matrix, or each of a stack into a row of its own."""
        if weight.ndim == 3:
            rows = torch.stack([self.pack(matrix) for matrix in weight])
            return F.pad(rows, (0, -rows.shape[1] % torch.float32.itemsize))
        if self.kind == "int8":
            codes, scales, _ = bnb_functions().int8_vectorwise_quant(weight.half())
            parts = [scales.float(), codes]
        else:
            options = {"blocksize": _BLOCK, "compress_statistics": self.double_quant, "quant_type": self.kind}
            codes, state = bnb_functions().quantize_4bit(weight.float(), **options)
            parts = (
                [state.offset, state.state2.absmax, state.absmax, codes] if self.double_quant else [state.absmax, codes]
            )
        return torch.cat([part.reshape(-1).view(torch.uint8) for part in parts])

    def nbytes(self, rows: int, columns: int) -> int:
        count, blocks = rows * columns, math.ceil(rows * columns / _BLOCK)
        if self.kind == "int8":
            return 4 * rows + count
        scales = 4 + 4 * math.ceil(blocks / _SCALES_IN_A_BLOCK) + blocks if self.double_quant else 4 * blocks
        return scales + math.ceil(count / 2)

    def unpack(self, packed: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        functions, count, packed = bnb_functions(), math.prod(shape), packed[: self.nbytes(*shape)]
        if self.kind == "int8":
            scales, codes = packed.split([4 * shape[0], count])
            return functions.int8_vectorwise_dequant(codes.view(torch.int8).view(shape), scales.view(torch.float32)).to(
                dtype
            )
        blocks, (numbers, codes) = math.ceil(count / _BLOCK), packed.tensor_split([-math.ceil(count / 2)])
        if self.double_quant:
            outer, inner = numbers[:-blocks].view(torch.float32), numbers[-blocks:].clone()
            table = _table_of_scales(packed.device)
            scales = (
                functions.dequantize_blockwise(inner, absmax=outer[1:], code=table, blocksize=_SCALES_IN_A_BLOCK)
                + outer[0]
            )
        else:
            scales = numbers.view(torch.float32)
        return four_bit_values(codes[:, None], scales, self.kind, _BLOCK, shape, dtype)


@cache
def _table_of_scales(device: torch.device) -> Tensor:
    return bnb_functions().create_dynamic_map().to(device)
