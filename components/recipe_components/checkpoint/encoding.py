"""Nested state as a JSON file and a safetensors file, so that reading it back never runs code."""

import json
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recipe_components.storage.safetensors_files import index_safetensors, write_safetensors
from recipe_components.storage.shards import Patch, patched_together, region_of
from recipe_components.storage.tensor_files import StoredTensor
from recipe_engine import RecipeError, TrainingError
from recipe_engine.errors import first_line
from recipe_engine.mesh import is_sharded, local_part

# JSON keeps lists, text and numbers as they are. Every JSON object is a tag: {kind: contents}.
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def read_state(stem: Path, lazily: bool = False) -> dict[str, Any]:
    """Read a saved state. If `lazily`, each tensor comes as a StoredTensor, to be read when there is room for it."""
    tensor_file = stem.with_suffix(".safetensors")
    tensors = index_safetensors(tensor_file) if tensor_file.exists() else {}
    with _malformed_refused(stem.with_suffix(".json")):
        document = json.loads(stem.with_suffix(".json").read_text(encoding="utf-8"))
        return {name: _decode(value, tensors, lazily) for name, value in document.items()}


@contextmanager
def _malformed_refused(path: Path) -> Iterator[None]:
    """The manifest's hashes show that a file is as it was written, and not that we wrote it."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise RecipeError(f"{path} is not as a checkpoint has it: {first_line(error)}. Use another.") from error


def read_shared_state(folder: Path, name: str, ranks: Sequence[int] | None = None) -> dict[str, Any]:
    """A state of which each rank, or each of these, may have written a part, with its tensors left in the files."""
    parts = [folder / name, *(path.with_suffix("") for path in sorted(folder.glob(f"{name}_rank_*.json")))]
    if ranks is not None:
        parts = [folder / stem_of_part(name, rank) for rank in ranks]
    with _malformed_refused(folder / f"{name}.json"):
        return _joined([read_state(stem, lazily=True) for stem in parts], f"{folder / name}")


def stem_of_part(name: str, rank: int) -> str:
    return f"{name}_rank_{rank}" if rank else name


def _joined(parts: list[Any], path: str) -> Any:
    if type(parts[0]) is dict:
        keys = dict.fromkeys(key for part in parts for key in part)
        return {key: _joined([part[key] for part in parts if key in part], f"{path}/{key}") for key in keys}
    if isinstance(parts[0], Patch):
        if (whole := patched_together(parts)) is None:
            raise RecipeError(f"{path} lacks some of its shards. Use another checkpoint.")
        return whole
    return [group for part in parts for group in part] if path.endswith("/param_groups") else parts[0]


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
        if is_sharded(value):
            if any(placement.is_partial() for placement in value.placements):
                raise TrainingError(f"{path} is a sum that the ranks have yet to take. Use dp_replicate_size.")
            start = [part.start for part in region_of(value)]
            return {"shard": [self._keep(local_part(value), path), list(value.shape), start]}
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
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)}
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
        "shard": lambda parts: Patch(tensors[parts[0]], *parts[1:]),
        "array": lambda key: tensors[key].read().numpy(),
        "bytes": bytes.fromhex,
        "dtype": lambda name: {str(item): item for item in vars(torch).values() if isinstance(item, torch.dtype)}[name],
        "path": Path,
        "dict": dict,
        "counter": lambda pairs: Counter(dict(pairs)),
        "deque": lambda parts: deque(*parts),
    }
    return readers[kind](_decode(contents, tensors, lazily))
