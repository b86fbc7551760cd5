"""Checkpoints of bitsandbytes: NF4 and FP4, with or without double quantization, and LLM.int8."""

import json
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from recipe_components.formats.format import Settings, Tensors, damaged, refusal, stems, taken
from recipe_components.storage.packed import packed_matrix
from recipe_components.storage.tensor_files import HostMemory, StoredTensor, bytes_of
from recipe_engine.extras import import_extra

# Their layers hold a matrix as (inputs, outputs), and transformers transposes it before it is quantized.
_WITH_CONV1D = ("gpt2", "openai-gpt")


class Bitsandbytes:
    def __init__(self, settings: Settings, model_type: str) -> None:
        kind = "int8" if settings.get("load_in_8bit") else settings.get("bnb_4bit_quant_type", "fp4")
        if kind not in ("int8", "nf4", "fp4"):
            raise refusal(f"quantized with bitsandbytes as {kind}, which cannot be read here")
        self.name = f"bitsandbytes {kind}"
        self.has_conv1d = model_type in _WITH_CONV1D

    def take(self, tensors: Tensors) -> Tensors:
        bnb_functions()  # If the library is missing, that is said now and not in the first step.
        packed = {f"{layer}.weight": self._int8(tensors, layer) for layer in stems(tensors, ".SCB")}
        for kind in ("nf4", "fp4"):
            for key in stems(tensors, ending := f".quant_state.bitsandbytes__{kind}"):
                try:
                    packed[key] = self._four_bit(tensors, key, kind, tensors.pop(key + ending))
                except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
                    raise damaged(f"the quant_state of {key} is not readable") from error
        return packed

    def _int8(self, tensors: Tensors, layer: str) -> StoredTensor:
        codes, order = taken(tensors, f"{layer}.weight"), tensors.pop(f"{layer}.weight_format", None)
        if codes.dtype is not torch.int8 or len(codes.shape) != 2:
            raise damaged(f"{layer}.weight is not a matrix of int8")
        if order and order.read().any():
            raise refusal("an LLM.int8 model in the tiles of one GPU, which bitsandbytes no longer reads")
        return self._matrix(layer, [codes, taken(tensors, f"{layer}.SCB", codes.shape[0])], _int8_values, codes.shape)

    def _four_bit(self, tensors: Tensors, key: str, kind: str, stored_state: StoredTensor) -> StoredTensor:
        state, codes = json.loads(bytes(bytes_of(stored_state.read()))), taken(tensors, key)
        if len(state["shape"]) != 2:
            raise refusal(f"a bitsandbytes model in which {key} is quantized, though it is not a matrix")
        count = math.prod(state["shape"])
        if codes.nbytes != math.ceil(count / 2):
            raise damaged(f"{key} does not have the size that its quant_state gives")
        blocks = math.ceil(count / state["blocksize"])
        tensors.pop(f"{key}.quant_map", None)  # The library goes by the type's name, and not by this table.
        # The codes may be stored as any type (quant_storage), so that FSDP can shard them.
        parts = [replace(codes, dtype=torch.uint8, shape=(codes.nbytes, 1)), taken(tensors, f"{key}.absmax", blocks)]
        if outer := state.get("nested_blocksize"):
            parts.append(taken(tensors, f"{key}.nested_absmax", math.ceil(blocks / outer)))
            parts.append(taken(tensors, f"{key}.nested_quant_map", 256))
            offset = torch.tensor(state["nested_offset"], dtype=torch.float32)
            parts.append(StoredTensor(HostMemory(offset), 0, offset.dtype, (1,)))
        return self._matrix(key, parts, _FourBit(kind, state["blocksize"], outer), tuple(state["shape"]))

    def _matrix(self, name: str, parts: list[StoredTensor], decode: Any, shape: tuple[int, ...]) -> StoredTensor:
        if self.has_conv1d and not name.startswith("lm_head"):
            return packed_matrix(parts, _Transposed(decode), shape[::-1])
        return packed_matrix(parts, decode, shape)


def bnb_functions() -> Any:
    return import_extra("bitsandbytes.functional", "quantization")


def four_bit_values(
    codes: Tensor, scales: Tensor, kind: str, block: int, shape: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    """Return the matrix of a column of NF4 or FP4 codes, with a scale for each block."""
    # Blocks run on from row to row, but the library's kernel for AVX-512 takes each row to start a block, and would use
    # the wrong scales. It is right for one long row, though only separate rows are shared among threads.
    rows = shape if shape[1] % block == 0 else (1, math.prod(shape))
    functions = bnb_functions()
    state = functions.QuantState(scales.float(), torch.Size(rows), None, block, kind, dtype)
    return functions.dequantize_4bit(codes, state).view(shape)


def _int8_values(codes: Tensor, scales: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    return bnb_functions().int8_vectorwise_dequant(codes, scales.float()).to(dtype)


@dataclass(frozen=True)
class _FourBit:
    kind: str
    block: int
    scales_in_a_block: int | None

    def __call__(
        self, codes: Tensor, scales: Tensor, *nested: Tensor, shape: tuple[int, int], dtype: torch.dtype
    ) -> Tensor:
        if nested:
            outer, table, offset = (part.float() for part in nested)
            options = {"absmax": outer, "code": table, "blocksize": self.scales_in_a_block}
            scales = bnb_functions().dequantize_blockwise(scales, **options) + offset
        return four_bit_values(codes, scales, self.kind, self.block, shape, dtype)


@dataclass(frozen=True)
class _Transposed:
    decode: Any

    def __call__(self, *parts: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        return self.decode(*parts, shape=shape[::-1], dtype=dtype).T.contiguous()
