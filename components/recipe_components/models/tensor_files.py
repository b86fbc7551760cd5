"""Tensors in files, read by position. A memory map would count every page that it touched as ours."""

import json
import math
import tempfile
import threading
import weakref
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from recipe_engine.errors import RecipeError, TrainingError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_LARGEST_HEADER = 100_000_000


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


class TensorFile:
    """An open file that several threads may read."""

    def __init__(self, file: FileIO, label: str) -> None:
        self.file = file
        self.label = label
        self.lock = threading.Lock()
        weakref.finalize(self, file.close)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self.lock:
            self.file.seek(offset)
            while buffer:
                try:
                    count = self.file.readinto(buffer)
                except OSError as error:
                    raise TrainingError(f"{self.label} cannot be read: {error.strerror}.") from error
                if not count:
                    raise TrainingError(f"{self.label} has become shorter. It must not change while a run uses it.")
                buffer = buffer[count:]


@dataclass(frozen=True)
class StoredTensor:
    file: TensorFile
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype)
        self.file.read_into(self.offset, bytes_of(tensor))
        return tensor


class WorkingFile(TensorFile):
    """A file with no name, so that it disappears however the process ends."""

    def __init__(self, folder: Path) -> None:
        file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 (closed with this object)
        super().__init__(cast(FileIO, file), f"the working file in {folder}")

    def append(self, tensor: Tensor) -> StoredTensor:
        data = bytes_of(tensor.detach().cpu().contiguous())
        with self.lock:
            offset = self.file.seek(0, 2)
            while data:
                try:
                    data = data[self.file.write(data) :]
                except OSError as error:
                    raise TrainingError(f"{self.label} cannot be written: {error.strerror}.") from error
        return StoredTensor(self, offset, tensor.dtype, tuple(tensor.shape))


def index_safetensors(path: Path) -> dict[str, StoredTensor]:
    """Where each tensor lies. The safetensors library does not tell offsets, so the header is read here."""
    try:
        file = TensorFile(FileIO(path), str(path))
        header_size = int.from_bytes(file.file.read(8), "little")
        header = json.loads(file.file.read(min(header_size, _LARGEST_HEADER)))
        header.pop("__metadata__", None)
        tensors = {
            key: StoredTensor(file, 8 + header_size + at["data_offsets"][0], _DTYPES[at["dtype"]], tuple(at["shape"]))
            for key, at in header.items()
        }
    except OSError as error:
        raise RecipeError(f"{path} cannot be read: {error.strerror}. Download or copy the model again.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RecipeError(f"{path} is not a readable safetensors file. Download or copy it again.") from error
    if any(tensor.offset + tensor.nbytes > path.stat().st_size for tensor in tensors.values()):
        raise RecipeError(f"{path} is cut short. Download or copy it again.")
    return tensors
