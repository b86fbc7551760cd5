"""Unpacks ggml's block types, on the device that holds them wherever there is torch code for the type."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from recipe_components.formats.format import refusal


@dataclass(frozen=True)
class Blocks:
    """Makes a matrix from the bytes of its rows.

    Attributes:
        head_size: For q and k, where llama.cpp has interleaved the rows of each head.
    """

    kind: str
    head_size: int | None = None

    def __post_init__(self) -> None:
        _check(self.kind)

    def __call__(self, rows: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        import gguf
        from transformers.integrations.gguf import dequant

        kind = gguf.GGMLQuantizationType[self.kind]
        blocks = (in_halves(rows, self.head_size) if self.head_size else rows).view(-1, gguf.GGML_QUANT_SIZES[kind][1])
        # Always in fp32, since a narrower type would round the scales, the products and the sums in turn.
        if kind in dequant.GGML_BLOCK:
            values = dequant.dequantize(blocks, int(kind), torch.float32)
        elif self.kind in ("Q5_0", "Q5_1"):
            values = _five_bit(blocks)
        else:
            values = torch.from_numpy(gguf.dequantize(blocks.cpu().numpy().reshape(rows.shape), kind))
        return values.view(shape).to(rows.device, dtype)


def in_halves(rows: Tensor, head_size: int) -> Tensor:
    """RoPE turns neighbouring rows in llama.cpp, and row i with row i + head_size / 2 in transformers."""
    return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2).contiguous()


def _five_bit(blocks: Tensor) -> Tensor:
    """transformers lacks these two, to which Q4_K and Q5_K fall back for rows that are no multiple of 256 long.

    A block is a scale in fp16, for Q5_1 also a minimum, the fifth bits of 32 values, and their lower four.
    """
    numbers, fifths, nibbles = blocks.split([blocks.shape[1] - 20, 4, 16], dim=1)
    numbers = numbers.contiguous().view(torch.float16).float()
    places = torch.arange(8, dtype=torch.uint8, device=blocks.device)
    codes = torch.cat([nibbles & 15, nibbles >> 4], dim=1) | ((fifths[:, :, None] >> places).flatten(1) & 1) << 4
    if numbers.shape[1] == 1:
        return codes.float().sub_(16).mul_(numbers)
    return codes.float().mul_(numbers[:, :1]).add_(numbers[:, 1:])


@cache
def _check(name: str) -> None:
    import gguf

    kind = gguf.GGMLQuantizationType[name]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError as error:
        remedy = "Name a file of another type, such as Q4_K_M."
        raise refusal(
            f"a GGUF file with tensors of type {name}, which the gguf package cannot unpack", remedy
        ) from error
