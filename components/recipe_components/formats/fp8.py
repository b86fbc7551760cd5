"""FP8 checkpoints, with a scale for each block of a matrix or one for all of it. It has no library of its own."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recipe_components.formats.format import Settings, Tensors, damaged, drop_activation_scales, refusal
from recipe_components.storage.packed import packed_matrix, stacked
from recipe_components.storage.tensor_files import StoredTensor

_CODES = (torch.float8_e4m3fn, torch.float8_e5m2)


class FP8:
    name = "fp8"

    def __init__(self, settings: Settings, model_type: str) -> None:
        self.block = settings.get("weight_block_size", (128, 128))
        if settings.get("expert_dtype", "fp8") != "fp8":
            raise refusal(f"an FP8 model with experts in {settings['expert_dtype']}, which cannot be read here")
        is_pair = isinstance(self.block, list | tuple) and len(self.block) == 2
        if self.block is not None and not (is_pair and all(isinstance(size, int) and size > 0 for size in self.block)):
            raise damaged(f"weight_block_size is {self.block}, and not a height and a width")

    def take(self, tensors: Tensors) -> Tensors:
        drop_activation_scales(tensors)
        packed = {}
        for key, codes in list(tensors.items()):
            # Whatever its name, a scale is what the codes are multiplied by.
            names = f"{key}_scale_inv", f"{key}_scale", f"{key.removesuffix('.weight')}.scale"
            if not (name := next((name for name in names if name in tensors), None)):
                continue
            if codes.dtype is torch.int8:
                raise refusal(f"an FP8 model that holds {key} in FP4, which cannot be read here")
            if codes.dtype in _CODES:
                packed[key] = self._weight(key, tensors.pop(key), tensors.pop(name))
        return packed

    def _weight(self, key: str, codes: StoredTensor, scales: StoredTensor) -> StoredTensor:
        if scales.dtype is torch.uint8:  # Powers of two (ue8m0), from writers that lack a type for them.
            scales = replace(scales, dtype=torch.float8_e8m0fnu)
        if len(codes.shape) == 2:
            return self._matrix(key, codes, scales)
        if len(codes.shape) != 3 or (scales.numel() > 1 and scales.shape[0] != codes.shape[0]):
            raise damaged(f"{key} is neither a matrix nor a stack of experts with scales for each")
        if self.block and "gate_up" in key and len(scales.shape) == 3:
            halves = codes.shape[1] / 2 / self.block[0]
            if halves % 1 and scales.shape[1] == 2 * math.ceil(halves):
                raise refusal(f"an FP8 model that does not tell whether a block of {key} spans both gate and up")
        experts = range(codes.shape[0])
        own = [scales if scales.numel() == 1 else _of_expert(scales, expert) for expert in experts]
        return stacked([self._matrix(key, _of_expert(codes, expert), own[expert]) for expert in experts])

    def _matrix(self, key: str, codes: StoredTensor, scales: StoredTensor) -> StoredTensor:
        (rows, columns), grid = codes.shape, scales.shape if len(scales.shape) == 2 else (scales.numel(), 1)
        if self.block and grid == (math.ceil(rows / self.block[0]), math.ceil(columns / self.block[1])):
            decode = _Blocks(*self.block)
        elif grid[1] == 1 and grid[0] in (1, 2, rows) and rows % grid[0] == 0:  # Two are for a fused gate and up.
            decode = _Blocks(rows // grid[0], columns)
        else:
            raise damaged(f"the {list(grid)} scales of {key} do not fit its shape and weight_block_size")
        return packed_matrix([codes, replace(scales, shape=grid)], decode, codes.shape)


def _of_expert(tensor: StoredTensor, expert: int) -> StoredTensor:
    return replace(tensor.rows(expert, expert + 1), shape=tensor.shape[1:])


@dataclass(frozen=True)
class _Blocks:
    height: int
    width: int

    def __call__(self, codes: Tensor, scales: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        values, whole = codes.float(), shape[1] // self.width
        scales = scales.float().repeat_interleave(self.height, dim=0)[: shape[0]]
        values[:, : whole * self.width].unflatten(1, (whole, self.width)).mul_(scales[:, :whole, None])
        if shape[1] % self.width:
            values[:, whole * self.width :].mul_(scales[:, whole:])
        return values.to(dtype)
