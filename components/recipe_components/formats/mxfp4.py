"""The experts of gpt-oss in MXFP4: 32 values of 4 bits share a power of two."""

from functools import cache

import torch
from torch import Tensor

from recipe_components.formats.format import Settings, Tensors, damaged, refusal, stems, taken
from recipe_components.storage.packed import packed_matrix, stacked, viewed_as

_VALUES_IN_A_BLOCK = 32
# Two bits of exponent and one of mantissa. The fourth bit is the sign.
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class MXFP4:
    name = "mxfp4"

    def __init__(self, settings: Settings, model_type: str) -> None:
        if model_type != "gpt_oss":
            raise refusal(f"a {model_type} model in MXFP4, whose layout is known here only for gpt_oss")

    def take(self, tensors: Tensors) -> Tensors:
        packed = {}
        for key in stems(tensors, "_blocks"):
            blocks, scales = tensors.pop(f"{key}_blocks"), taken(tensors, f"{key}_scales")
            fits = len(scales.shape) == 3 and blocks.shape == (*scales.shape, _VALUES_IN_A_BLOCK // 2)
            if not fits or {blocks.dtype, scales.dtype} != {torch.uint8}:
                raise damaged(f"{key}_blocks and {key}_scales do not fit each other")
            experts, outputs, count = scales.shape
            # Blocks run along the inputs, which the model has as its rows.
            shape = count * _VALUES_IN_A_BLOCK, outputs
            parts = ([blocks.rows(own, own + 1), scales.rows(own, own + 1)] for own in range(experts))
            packed[key] = stacked([packed_matrix(own, _values, shape) for own in parts])
        return packed


def _values(blocks: Tensor, scales: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """transformers has a function for this, but it is too slow to run for each use."""
    # bf16 holds every value exactly, and fp16 lacks the range of the scales.
    values = _pairs(blocks.device).index_select(0, blocks.flatten().int()).view(torch.bfloat16)
    values = values.view(-1, _VALUES_IN_A_BLOCK).mul_(viewed_as(scales, torch.float8_e8m0fnu).view(-1, 1).bfloat16())
    return values.view(shape[::-1]).T.contiguous().to(dtype)


@cache
def _pairs(device: torch.device) -> Tensor:
    """Return the two values of each byte in bf16, as one int32. The lower four bits hold the first."""
    values = [*_MAGNITUDES, *(-own for own in _MAGNITUDES)]
    pairs = torch.tensor([[low, high] for high in values for low in values], dtype=torch.bfloat16, device=device)
    return pairs.view(torch.int32).flatten()
