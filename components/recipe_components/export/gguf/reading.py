"""A GGUF file read back by position, and as the weights of the model that it was made from."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from io import FileIO
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from recipe_components.export.gguf.tensors import HEAD, Part
from recipe_components.export.gguf.writing import FLOATS
from recipe_components.storage.tensor_files import StoredTensor, TensorFile, on_demand
from recipe_engine import TrainingError

_ROWS_AT_ONCE = 256


class GGUFFile:
    """Raises ValueError or IndexError for a file that is not a whole GGUF file.

    Attributes:
        tensors: A quantized one reads as fp32.
        bits: What each tensor takes for a weight, scales included.
    """

    def __init__(self, path: Path) -> None:
        reader, file = gguf.GGUFReader(path), TensorFile(FileIO(path), str(path))
        self.path = path
        self.metadata = {name: field.contents() for name, field in reader.fields.items()}
        self.tensors: dict[str, StoredTensor] = {}
        self.bits = {own.name: 8 * own.n_bytes / own.n_elements for own in reader.tensors}
        for own in reader.tensors:
            shape, start = tuple(int(size) for size in reversed(own.shape)), int(own.data_offset)
            if own.tensor_type in FLOATS:
                self.tensors[own.name] = StoredTensor(file, start, FLOATS[own.tensor_type], shape)
            else:
                values = _Dequantized(file, start, own.tensor_type, shape[-1])
                self.tensors[own.name] = StoredTensor(values, 0, torch.float32, shape)


class _Dequantized:
    """A quantized tensor's bytes as they would be in fp32."""

    def __init__(self, file: TensorFile, start: int, kind: gguf.GGMLQuantizationType, width: int) -> None:
        self.file, self.start, self.kind = file, start, kind
        self.row_bytes, (self.stored_row_bytes,) = 4 * width, gguf.quant_shape_to_byte_shape((width,), kind)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            row, skipped = divmod(offset, self.row_bytes)
            count = min(math.ceil((skipped + len(buffer)) / self.row_bytes), _ROWS_AT_ONCE)
            stored = np.empty(count * self.stored_row_bytes, np.uint8)
            self.file.read_into(self.start + row * self.stored_row_bytes, stored.data)
            values = gguf.dequantize(stored, self.kind).view(np.uint8)[skipped:][: len(buffer)]
            buffer[: len(values)] = values.data
            buffer, offset = buffer[len(values) :], offset + len(values)

    def write(self, offset: int, data: memoryview) -> None:
        raise TrainingError("A GGUF file is only read here.")


class WeightsInGGUF:
    """A file's tensors as the `Weights` of the language model that they were made from."""

    def __init__(self, file: GGUFFile, parts: Mapping[str, Part]) -> None:
        made_of: dict[str, list[tuple[Part, StoredTensor]]] = defaultdict(list)
        for name, part in parts.items():
            source = "lm_head.weight" if name == HEAD else part.source.replace(".language_model.", ".")
            made_of[source].append((part, file.tensors[name]))
        self.entries = {name: _undone(own) for name, own in made_of.items()}

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def read(self, name: str) -> Tensor:
        return self.entries[name].read()

    def locate(self, name: str) -> StoredTensor | None:
        return self.entries.get(name)


def _undone(parts: list[tuple[Part, StoredTensor]]) -> StoredTensor:
    (part, stored), shape = parts[0], parts[0][0].source_shape
    if part.rows is None and not part.shift and stored.shape == shape:
        return stored
    return on_demand(partial(_put_together, parts, shape), torch.float32, shape)


def _put_together(parts: list[tuple[Part, StoredTensor]], shape: tuple[int, ...]) -> Tensor:
    weight = torch.empty(shape)
    for part, stored in parts:
        part.put_back(stored.read(), weight)
    return weight
