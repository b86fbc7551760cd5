"""The safetensors format, piece by piece. Its library tells no offsets, and writes only tensors that are in memory."""

import json
import math
from collections.abc import Mapping
from io import FileIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recipe_components.storage.tensor_files import StoredTensor, TensorFile, bytes_of, on_host, pieces_of
from recipe_engine import RecipeError, TrainingError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LARGEST_HEADER = 100_000_000
_MOST_DIMENSIONS = 64


def index_safetensors(path: Path) -> dict[str, StoredTensor]:
    """Find where each tensor lies in a file, which is opened for reading only."""
    try:
        file = TensorFile(FileIO(path), str(path))
        header_size = int.from_bytes(file.file.read(8), "little")
        if header_size > _LARGEST_HEADER:
            raise ValueError("the header is over the format's limit")
        header = json.loads(file.file.read(header_size))
        header.pop("__metadata__", None)
        tensors = {key: _stored(file, 8 + header_size, entry) for key, entry in header.items()}
        end = 8 + header_size
        for offset, size in sorted((tensor.offset, tensor.nbytes) for tensor in tensors.values()):
            if offset < end:
                raise ValueError("two tensors overlap")
            end = offset + size
    except OSError as error:
        raise RecipeError(f"{path} cannot be read: {error.strerror}. Download or copy the model again.") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise RecipeError(f"{path} is not a readable safetensors file. Download or copy it again.") from error
    if end > path.stat().st_size:
        raise RecipeError(f"{path} is cut short. Download or copy it again.")
    return tensors


def _stored(file: TensorFile, first_offset: int, entry: Mapping[str, Any]) -> StoredTensor:
    """The header has no checksum, so a changed digit shows only in sizes that do not agree."""
    (start, stop), shape = entry["data_offsets"], tuple(entry["shape"])
    if len(shape) > _MOST_DIMENSIONS or not all(type(number) is int and number >= 0 for number in (start, *shape)):
        raise ValueError("a size is no whole number")
    tensor = StoredTensor(file, first_offset + start, _DTYPES[entry["dtype"]], shape)
    # Even an empty tensor has strides, which must fit in torch's integers.
    if start + tensor.nbytes != stop or math.prod(filter(None, shape)) >= 2**60:
        raise ValueError("a shape does not fit its bytes")
    return tensor


def write_safetensors(
    tensors: Mapping[str, Tensor | StoredTensor], path: Path, casts: Mapping[str, torch.dtype] | None = None
) -> None:
    """Write each tensor in its own type, unless `casts` gives it another."""
    scaled = {name: torch.bfloat16 for name, item in tensors.items() if isinstance(item, StoredTensor) and item.scale}
    dtypes = {name: item.dtype for name, item in tensors.items()} | scaled | dict(casts or {})
    # Widest first, so that every tensor is aligned for readers that map the file.
    names = sorted(tensors, key=lambda name: -dtypes[name].itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        if dtypes[name] not in _NAMES:
            raise TrainingError(f"{name} has the type {dtypes[name]}, which a safetensors file cannot hold.")
        start, end = end, end + tensors[name].numel() * dtypes[name].itemsize
        header[name] = {"dtype": _NAMES[dtypes[name]], "shape": list(tensors[name].shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.writelines(bytes_of(_cast(piece, dtypes[name], name)) for piece in pieces_of(tensors[name]))


def _cast(piece: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    cast = on_host(piece, dtype)
    if dtype is torch.float16 and piece.dtype is not dtype and cast.isinf().any() and not piece.isinf().any():
        raise TrainingError(f"{name} has values too large for fp16. Save it as bf16 or fp32.")
    return cast
