"""Nested state as a JSON file and a safetensors file, so that reading it back never runs code."""

import json
from collections import Counter, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recipe_components.models.safetensors_files import index_safetensors, write_safetensors
from recipe_components.models.tensor_files import StoredTensor
from recipe_engine.errors import TrainingError

# JSON keeps lists, text and numbers as they are. Every JSON object is a tag: {kind: contents}.
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def read_state(stem: Path, lazily: bool = False) -> dict[str, Any]:
    """If `lazily`, each tensor comes as a StoredTensor, to be read when there is room for it."""
    tensor_file = stem.with_suffix(".safetensors")
    tensors = index_safetensors(tensor_file) if tensor_file.exists() else {}
    document = json.loads(stem.with_suffix(".json").read_text(encoding="utf-8"))
    return {name: _decode(value, tensors, lazily) for name, value in document.items()}


class Encoded:
    """A state that is ready to be written. Its tensors are still the live ones."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.tensors: dict[str, Tensor | StoredTensor] = {}
        self.text = json.dumps({name: self.encode(value, name) for name, value in state.items()})

    def write(self, stem: Path) -> None:
        stem.with_suffix(".json").write_text(self.text, encoding="utf-8")
        if self.tensors:
            write_safetensors(self.tensors, stem.with_suffix(".safetensors"))

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, Tensor | StoredTensor):
            return {"tensor": self._keep(value, path)}
        if isinstance(value, np.ndarray):
            return {"array": self._keep(torch.from_numpy(value.copy()), path)}
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, Path):
            return {"path": str(value)}
        if isinstance(value, Mapping):
            pairs = [[self.encode(key, path), self.encode(item, f"{path}/{key}")] for key, item in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        if isinstance(value, list | deque | tuple | set | frozenset):
            items = [self.encode(item, f"{path}/{index}") for index, item in enumerate(value)]
            if isinstance(value, deque):
                return {"deque": [items, value.maxlen]}
            return next(({kind: items} for kind, cls in _COLLECTIONS.items() if isinstance(value, cls)), items)
        raise TrainingError(
            f"{path} has the type {type(value).__name__}, which a checkpoint cannot hold. "
            "Have state_dict return tensors, arrays, numbers, text, and lists and mappings of those."
        )

    def _keep(self, tensor: Tensor | StoredTensor, path: str) -> str:
        while path in self.tensors:
            path += "'"
        self.tensors[path] = tensor
        return path


def _decode(value: Any, tensors: Mapping[str, StoredTensor], lazily: bool) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors, lazily) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, contents),) = value.items()
    readers: dict[str, Any] = _COLLECTIONS | {
        "tensor": lambda key: tensors[key] if lazily else tensors[key].read(),
        "array": lambda key: tensors[key].read().numpy(),
        "bytes": bytes.fromhex,
        "path": Path,
        "dict": dict,
        "counter": lambda pairs: Counter(dict(pairs)),
        "deque": lambda parts: deque(*parts),
    }
    return readers[kind](_decode(contents, tensors, lazily))
