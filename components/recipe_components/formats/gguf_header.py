"""The header of a GGUF file. The gguf package's reader makes several arrays of every token, which takes seconds."""

import math
import os
import re
import struct
from io import FileIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, get_args

import numpy as np
import torch

from recipe_components.formats.format import refusal
from recipe_components.storage.tensor_files import StoredTensor, TensorFile

Metadata = dict[str, Any]

AGAIN = "Download or copy it again."
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Far above real files. A damaged length must not have us read the weights as a list.
_LARGEST_HEADER, _LONGEST_LIST = 2**27, 2**22
_MOST_DIMENSIONS = 8
# The types of the keys that all architectures share.
_KEY_TYPES: dict[str, Any] = {
    r"general\.(architecture|type)|tokenizer\.(chat_template(\..*)?|ggml\.(model|pre))": str,
    r"general\.alignment|split\.(tensors\.)?count": int,
    r"tokenizer\.ggml\.(bos|eos|eot|eom|unknown|padding)_token_id": int,
    r"tokenizer\.ggml\.add_(bos_token|eos_token|space_prefix)": bool,
    r"tokenizer\.ggml\.(tokens|merges)": list[str],
    r"tokenizer\.ggml\.(token_type|eos_token_ids)": list[int],
    r"tokenizer\.ggml\.scores": list[int | float],
}


class Entry(NamedTuple):
    """A tensor of the file.

    Attributes:
        kind: The name of its ggml type.
        stored: Its values, or for a quantized one, the bytes of each row.
    """

    kind: str
    shape: tuple[int, ...]
    stored: StoredTensor

    @property
    def is_quantized(self) -> bool:
        return self.kind not in _FLOATS


def read_header(path: Path) -> tuple[Metadata, dict[str, Entry]]:
    try:
        with path.open("rb") as file:
            if file.read(8) not in (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0"):
                raise refusal(f"{path}, which is not a little-endian GGUF file of version 2 or 3", AGAIN)
            return _Parser(file, path).header()
    except OSError as error:
        raise refusal(f"a GGUF model whose file {path} cannot be read: {error.strerror}", AGAIN) from error
    except EOFError as error:
        raise refusal(f"a GGUF model whose file {path} is cut short", AGAIN) from error
    except (KeyError, ValueError, TypeError, IndexError, ZeroDivisionError, RecursionError) as error:
        raise refusal(f"a GGUF model whose file {path} is damaged", AGAIN) from error


class _Parser:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self.file, self.path, self.size = file, path, os.fstat(file.fileno()).st_size
        self.header_size = 0

    def header(self) -> tuple[Metadata, dict[str, Entry]]:
        tensors, keys = self.count("Q"), self.count("Q")
        metadata = {self.text(): self.value(*self.numbers("I")) for _ in range(keys)}
        if wrong := [key for key, value in metadata.items() if not _has_its_type(key, value)]:
            raise refusal(f"a GGUF model whose file {self.path} has a {wrong[0]} of the wrong type", AGAIN)
        table: list[Any] = [(self.text(), self.shape(), *self.numbers("I"), *self.numbers("Q")) for _ in range(tensors)]
        start = self.file.tell() + -self.file.tell() % max(metadata.get("general.alignment", 32), 0)
        medium = TensorFile(FileIO(self.path), str(self.path))
        return metadata, {name: self.entry(medium, start + at, kind, shape) for name, shape, kind, at in table}

    def entry(self, medium: TensorFile, offset: int, number: int, shape: tuple[int, ...]) -> Entry:
        import gguf

        if number not in gguf.GGML_QUANT_SIZES:
            remedy = "Upgrade that package, or name a file of another type, such as Q4_K_M."
            raise refusal(f"a GGUF file with tensors of type {number}, which the gguf package does not know", remedy)
        kind = gguf.GGMLQuantizationType(number)
        if kind.name in _FLOATS:
            stored = StoredTensor(medium, offset, _FLOATS[kind.name], shape)
        else:
            stored = StoredTensor(medium, offset, torch.uint8, gguf.quant_shape_to_byte_shape(shape, kind))
        if not math.prod(shape):
            raise ValueError
        if offset + stored.nbytes > self.size:
            raise EOFError
        return Entry(kind.name, shape, stored)

    def shape(self) -> tuple[int, ...]:
        return self.numbers("Q", self.count("I", _MOST_DIMENSIONS))[::-1] or (1,)

    def count(self, code: str, limit: int = _LONGEST_LIST) -> int:
        if (count := self.numbers(code)[0]) > limit:
            raise ValueError
        return count

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.text()
        if kind == _ARRAY:
            (inner,), count = self.numbers("I"), self.count("Q")
            return list(
                self.numbers(_NUMBERS[inner], count) if inner in _NUMBERS else (self.value(inner) for _ in range(count))
            )
        (number,) = self.numbers(_NUMBERS[kind])
        return float(str(np.float32(number))) if kind == _FLOAT32 else number  # 1e-05, and not 9.999999747e-06.

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self.read(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def text(self) -> str:
        return self.read(int.from_bytes(self.read(8), "little")).decode(errors="replace")

    def read(self, count: int) -> bytes:
        self.header_size += count
        if self.header_size > _LARGEST_HEADER:
            raise EOFError if count > self.size else ValueError
        if len(data := self.file.read(count)) < count:
            raise EOFError
        return data


def _has_its_type(key: str, value: Any) -> bool:
    kind = next((kind for pattern, kind in _KEY_TYPES.items() if re.fullmatch(pattern, key)), object)
    if members := get_args(kind):
        return isinstance(value, list) and all(isinstance(item, members) for item in value[:1])  # All are of one type.
    return isinstance(value, kind)
