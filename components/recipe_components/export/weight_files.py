"""A whole model's weights as safetensors files, under the keys and in the files that its base has."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from recipe_components.building.built_model import NamedWeights
from recipe_components.storage.packed import Packed
from recipe_components.storage.safetensors_files import write_safetensors
from recipe_components.storage.tensor_files import StoredTensor, on_demand, whole

if TYPE_CHECKING:
    from recipe_components.models.file_layout import Conversion, FileLayout
    from recipe_components.models.pretrained_weights import PretrainedWeights

Casts = Mapping[str, torch.dtype]

SHARD_BYTES = 5 * 10**9


def once_each(weights: NamedWeights) -> NamedWeights:
    """Keep a tied weight only under its first name."""
    first_names = {id(value): name for name, value in reversed(weights.items())}
    return {name: value for name, value in weights.items() if first_names[id(value)] == name}


def write_like_base(
    weights: NamedWeights, needed: NamedWeights, casts: Casts, base: "PretrainedWeights", is_changed: bool, folder: Path
) -> None:
    """Write every key of the base's files. What the model has no use for, such as a draft head, is copied.

    Args:
        needed: The weights that a reader must find. A tied one needs only one of its names.
        is_changed: The config is not the base's, so the model may have fewer blocks than the files.
    """
    tensors, types = _in_layout(weights, needed, casts, base.layout)
    kinds = {_kind_of(key) for key in tensors} if is_changed else set()
    carried = [key for key in base.layout.unused if base.is_expected_to_be_unused(key) or _kind_of(key) not in kinds]
    tensors |= {key: base.in_files[key] for key in carried}
    packed = [key for key, stored in base.in_files.items() if isinstance(stored.file, Packed)]
    types = {key: Counter(casts.values()).most_common(1)[0][0] for key in packed} | dict(types)
    if packed or any(path.suffix != ".safetensors" for path in base.files):
        return write_shards(tensors, types, folder / "model", SHARD_BYTES)
    homes = {key: path.name for path, own in base.files.items() for key in own}
    last = max(homes.values())
    _write_files(tensors, types, {key: homes.get(key, last) for key in tensors}, folder / "model")


def write_as_usual(weights: NamedWeights, casts: Casts, module: Any, folder: Path) -> None:
    """Write a transformers model that has no base, or another kind of base, as `save_pretrained` would."""
    from recipe_components.models.file_layout import FileLayout

    layout = FileLayout.usual(module, {name: value.shape for name, value in weights.items()})
    write_shards(*_in_layout(weights, weights, casts, layout), folder / "model", SHARD_BYTES)


def _in_layout(
    weights: NamedWeights, needed: NamedWeights, casts: Casts, layout: "FileLayout"
) -> tuple[NamedWeights, Casts]:
    names = {key: name for key, name in layout.names.items() if name in weights}
    tensors = {key: weights[name] for key, name in names.items()}
    covered = {*names.values(), *(name for own in layout.conversions for name in own.shapes)}
    for conversion in layout.conversions:
        parts, first = _Parts(conversion, weights), next(iter(conversion.shapes))
        for key in conversion.patterns:
            dtype = casts.get(first, weights[first].dtype)
            tensors[key] = on_demand(partial(parts.take, key), dtype, conversion.file_shapes[key])
    # The files may have a tied weight under its second name alone.
    twins = {id(weights[name]) for name in covered - needed.keys() if name in weights}
    new = [name for name in needed if name not in covered and id(weights[name]) not in twins]
    names |= {name: name for name in new}
    tensors |= {name: weights[name] for name in new}
    return tensors, {key: casts[name] for key, name in names.items() if name in casts}


class _Parts:
    """Takes a fused weight apart once for all of its parts, and lets go of each when it is taken."""

    def __init__(self, conversion: "Conversion", weights: NamedWeights) -> None:
        self.conversion, self.weights = conversion, weights
        self.waiting: dict[str, Tensor] = {}

    def take(self, key: str) -> Tensor:
        if key not in self.waiting:
            self.waiting = self.conversion.for_files(lambda name: whole(self.weights[name]))
        return self.waiting.pop(key).contiguous()


def _kind_of(key: str) -> str:
    return re.sub(r"\.\d+\.", ".", key)


def write_shards(tensors: NamedWeights, casts: Casts, stem: Path, most_bytes: int | None) -> None:
    numbers: dict[str, int] = {}
    count, size = 1, 0
    for name, value in tensors.items():
        nbytes = _size(value, casts.get(name))
        if size and most_bytes and size + nbytes > most_bytes:
            count, size = count + 1, 0
        numbers[name], size = count, size + nbytes
    endings = {name: f"-{number:05d}-of-{count:05d}" if count > 1 else "" for name, number in numbers.items()}
    _write_files(tensors, casts, {name: f"{stem.name}{ending}.safetensors" for name, ending in endings.items()}, stem)


def _write_files(tensors: NamedWeights, casts: Casts, homes: Mapping[str, str], stem: Path) -> None:
    for filename in (filenames := set(homes.values())):
        own = {name: value for name, value in tensors.items() if homes[name] == filename}
        write_safetensors(own, stem.with_name(filename), casts)
    if filenames != {f"{stem.name}.safetensors"}:
        total = sum(_size(value, casts.get(name)) for name, value in tensors.items())
        index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(homes.items()))}
        stem.with_suffix(".safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def _size(value: Tensor | StoredTensor, cast: torch.dtype | None) -> int:
    return value.numel() * (cast or value.dtype).itemsize
