"""A transformers model's weights, found in its files by transformers' own renaming and conversion rules."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from recipe_components.storage.safetensors_files import index_safetensors
from recipe_components.storage.tensor_files import StoredTensor
from recipe_engine import OptionError, RecipeError
from recipe_engine.errors import first_line, some

log = logging.getLogger(__name__)

# Older files hold buffers that today's models compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"position_ids$", r"\.attn\.(masked_)?bias$")


@dataclass(frozen=True)
class _Entry:
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    stored: StoredTensor | None = None


class PretrainedWeights:
    """The files may lack the `optional` weights. What they have of the `unwanted` ones is passed over."""

    def __init__(
        self, model: Any, files: Sequence[Path], optional: Collection[str] = (), unwanted: Collection[str] = ()
    ) -> None:
        self.model = model
        self.entries: dict[str, _Entry] = {}
        expected = model.state_dict(keep_vars=True)
        unused = self._match({key: entry for file in files for key, entry in _index(file).items()}, expected)
        self._share_between_tied(expected)
        self.entries = {name: entry for name, entry in self.entries.items() if name not in unwanted}
        self._check(
            {name: item for name, item in expected.items() if name in self.entries or name not in optional}, unused
        )

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def read(self, name: str) -> Tensor:
        return self.entries[name].read()

    def locate(self, name: str) -> StoredTensor | None:
        return self.entries[name].stored

    def _match(self, in_files: dict[str, _Entry], expected: dict[str, Tensor]) -> list[str]:
        """Fill `entries`, and return the keys that the model has no place for."""
        rules = get_model_conversion_mapping(self.model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        prefix = self.model.base_model_prefix
        to_convert: dict[str, list[tuple[str, str, _Entry]]] = defaultdict(list)
        unused = []
        # In natural order, because experts are stacked in the order in which they are collected.
        for key in sorted(in_files, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, expected)
            if name not in expected and key in expected:
                name, pattern = key, None
            if name not in expected:
                unused.append(key)
            elif pattern is None:
                self.entries[name] = in_files[key]
            else:
                to_convert[name].append((key, pattern, in_files[key]))
        for name, sources in to_convert.items():
            converter = next(rule for rule in converters if sources[0][1] in rule.source_patterns)
            try:
                results = self._convert(converter, name, sources, on_meta=True)
            except (RuntimeError, ValueError, KeyError) as error:
                raise OptionError("", f"has files from which {name} cannot be made: {first_line(error)}.") from error
            for target, result in results.items():
                read = partial(self._read_converted, converter, name, sources, target)
                self.entries[target] = _Entry(tuple(result.shape), read)
        return unused

    def _convert(
        self, rule: Any, name: str, sources: list[tuple[str, str, _Entry]], on_meta: bool
    ) -> dict[str, Tensor]:
        converter = deepcopy(rule)
        for key, pattern, entry in sources:
            read = partial(torch.empty, entry.shape, device="meta") if on_meta else entry.read
            converter.add_tensor(name, key, pattern, read)
        results = converter.convert(name, model=self.model, config=self.model.config)
        return {target: value[0] if isinstance(value, list) else value for target, value in results.items()}

    def _read_converted(self, rule: Any, name: str, sources: list[tuple[str, str, _Entry]], target: str) -> Tensor:
        return self._convert(rule, name, sources, on_meta=False)[target].contiguous()

    def _share_between_tied(self, expected: dict[str, Tensor]) -> None:
        aliases = defaultdict(list)
        for name, tensor in expected.items():
            aliases[id(tensor)].append(name)
        for names in aliases.values():
            present = [name for name in names if name in self.entries]
            for other in present[1:]:
                if not torch.equal(self.read(present[0]), self.read(other)):
                    remedy = "Set model.config.tie_word_embeddings: false."
                    raise OptionError("", f"ties {other} to {present[0]}, but they differ in its files. {remedy}")
            if present:
                self.entries |= dict.fromkeys(names, self.entries[present[0]])

    def _check(self, expected: dict[str, Tensor], unused: list[str]) -> None:
        computed = self.model._keys_to_ignore_on_load_missing or ()
        missing = [
            name
            for name, tensor in expected.items()
            if name not in self.entries and (tensor.is_meta or not any(re.search(rule, name) for rule in computed))
        ]
        if missing:
            raise OptionError(
                "",
                f"has files that lack {len(missing)} of its weights: {some(missing)}. "
                "Check that the files are complete, and that they are of this kind of model.",
            )
        misfits = [
            f"{name} is {list(entry.shape)} and not {list(expected[name].shape)}"
            for name, entry in self.entries.items()
            if name in expected and entry.shape != tuple(expected[name].shape)
        ]
        if misfits:
            raise OptionError("", f"has a config that does not fit its files, in which {some(misfits, 2)}.")
        harmless = (*_OBSOLETE, *(self.model._keys_to_ignore_on_load_unexpected or ()))
        if unused := [key for key in unused if not any(re.search(rule, key) for rule in harmless)]:
            log.warning(f"{type(self.model).__name__} has no use for these tensors in its files: {some(unused)}.")


def _index(path: Path) -> dict[str, _Entry]:
    if path.suffix == ".safetensors":
        return {key: _Entry(stored.shape, stored.read, stored) for key, stored in index_safetensors(path).items()}
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise RecipeError(f"{path} cannot be read as plain tensors. Convert the model to safetensors.") from error
    clone = partial(torch.clone, memory_format=torch.contiguous_format)
    return {key: _Entry(tuple(tensor.shape), partial(clone, tensor)) for key, tensor in tensors.items()}
