"""Nested state as a JSON file and a safetensors file, so that reading it back never runs code."""

import json
from collections import Counter, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from recipe_engine.errors import TrainingError

# JSON keeps lists, text and numbers as they are. Every JSON object is a tag: {kind: contents}.
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def write_state(state: Mapping[str, Any], stem: Path) -> None:
    encoder = _Encoder()
    document = {name: encoder.encode(value, name) for name, value in state.items()}
    stem.with_suffix(".json").write_text(json.dumps(document), encoding="utf-8")
    if encoder.tensors:
        save_file(encoder.tensors, stem.with_suffix(".safetensors"))


def read_state(stem: Path) -> dict[str, Any]:
    tensor_file = stem.with_suffix(".safetensors")
    tensors = load_file(tensor_file) if tensor_file.exists() else {}
    document = json.loads(stem.with_suffix(".json").read_text(encoding="utf-8"))
    return {name: _decode(value, tensors) for name, value in document.items()}


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.storages: set[int] = set()

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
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

    def _keep(self, tensor: Tensor, path: str) -> str:
        tensor = tensor.detach().cpu().contiguous()
        if tensor.untyped_storage().data_ptr() in self.storages:  # safetensors refuses shared memory.
            tensor = tensor.clone()
        self.storages.add(tensor.untyped_storage().data_ptr())
        while path in self.tensors:
            path += "'"
        self.tensors[path] = tensor
        return path


def _decode(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, contents),) = value.items()
    # Copied, so that nothing refers to the file once it is pruned.
    readers: dict[str, Any] = _COLLECTIONS | {
        "tensor": lambda key: tensors[key].clone(),
        "array": lambda key: tensors[key].numpy().copy(),
        "bytes": bytes.fromhex,
        "path": Path,
        "dict": dict,
        "counter": lambda pairs: Counter(dict(pairs)),
        "deque": lambda parts: deque(*parts),
    }
    return readers[kind](_decode(contents, tensors))
