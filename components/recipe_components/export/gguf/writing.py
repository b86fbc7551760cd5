"""Writes a GGUF file a few rows at a time."""

import math
import subprocess
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType
from torch import Tensor

from recipe_components.building.built_model import NamedWeights
from recipe_components.export.gguf.families import Metadata
from recipe_components.export.gguf.tensors import EMBEDDING, HEAD
from recipe_components.export.quantizations import K_TYPES
from recipe_components.storage.tensor_files import bytes_of, rows_of
from recipe_engine import RecipeError, TrainingError

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}


def write_gguf(path: Path, metadata: Metadata, tensors: NamedWeights, quantization: str) -> None:
    if quantization not in K_TYPES:
        return _write(path, metadata, tensors, quantization)
    _write(draft := path.with_suffix(".f16"), metadata, tensors, "f16")
    command = ["llama-quantize", str(draft), str(path), quantization.upper()]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    draft.unlink()
    if result.returncode:
        said = " ".join(result.stderr.splitlines()[-2:])
        raise TrainingError(f"llama-quantize failed with status {result.returncode}: {said} Try q8_0 or q4_0.")


def _write(path: Path, metadata: Metadata, tensors: NamedWeights, quantization: str) -> None:
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture" and value != []:
            writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quantization == "f32" else f"MOSTLY_{quantization.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    types = {name: _type_of(name, value.shape, Type[quantization.upper()], tensors) for name, value in tensors.items()}
    for name, value in tensors.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(value.shape, types[name]))
        writer.add_tensor_info(name, value.shape, np.dtype(np.float32), size, types[name])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        # The writer's own method takes each tensor whole.
        assert writer.fout
        file = writer.fout[0]
        for name, value in tensors.items():
            writer.write_padding(file, file.tell())
            for rows in rows_of(value):
                file.write(_encoded(name, rows, types[name]))
        writer.write_padding(file, file.tell())
    finally:
        writer.close()


def _type_of(name: str, shape: tuple[int, ...], wanted: Type, tensors: NamedWeights) -> Type:
    if len(shape) == 1 or "ffn_gate_inp" in name:  # llama.cpp takes vectors and routers only in fp32.
        return Type.F32
    if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
        return Type.F16
    # The head loses far more to 4 bits than any other matrix.
    return Type.Q8_0 if wanted is Type.Q4_0 and name == (HEAD if HEAD in tensors else EMBEDDING) else wanted


def _encoded(name: str, rows: Tensor, kind: Type) -> memoryview:
    if kind not in FLOATS:
        return gguf.quantize(rows.numpy(), kind).data
    if kind is Type.F16 and rows.abs().max() > torch.finfo(torch.float16).max:
        raise RecipeError(f"--quantize: {name} has values beyond the range of f16. Choose bf16.")
    return bytes_of(rows.to(FLOATS[kind]))
