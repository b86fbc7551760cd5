"""A model as a folder that stock transformers, peft or diffusers loads. Nothing else turns a model into files."""

import json
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.utils._pytree import tree_map_only

from recipe_components.adapters.files import save_adapter
from recipe_components.building.built_model import BuiltModel, NamedWeights
from recipe_components.models.info import ModelInfo
from recipe_components.models.names import stock_name
from recipe_components.storage.safetensors_files import write_safetensors
from recipe_engine import TrainingError
from recipe_engine.files import published_folder

_SHARD_BYTES = 5 * 10**9


@runtime_checkable
class WritesForDiffusers(Protocol):
    """The processor of a model that diffusers loads, whose config and adapters have formats of their own."""

    def write_config(self, folder: Path) -> None: ...

    def write_adapter(self, model: Any, folder: Path, dtype: torch.dtype | None) -> None: ...


@dataclass
class HuggingFaceExport:
    """Writes a piece at a time, so that a swapped model is never whole in memory.

    Attributes:
        tokenizer: The tokenizer, or the processor that has it.
        stop_tokens: The tokens that the replies of the training data end with.
    """

    model: BuiltModel
    tokenizer: Any
    stop_tokens: Sequence[int]
    dtype: torch.dtype | None

    def write(self, path: Path, base_path: Path, merge: bool = False) -> None:
        """Write the adapter if there is one and it is not to be merged, and else the whole model.

        An adapter is useless without its base, so a base that exists nowhere else is written to `base_path`.
        """
        try:
            with published_folder(path) as folder:
                if self.model.adapter_configs and not merge:
                    self._write_adapter(folder, None if self.model.source.name else self._written_base(base_path))
                else:
                    self._write_whole(folder, self.dtype or torch.float32, merge)
                self._write_tokenizer(folder)
                self._write_generation_config(folder)
                self.model.finish_export(folder)
        except (OSError, SafetensorError) as error:
            raise TrainingError(f"{path} could not be saved: {error}. Rerun to retry.") from error

    def _write_adapter(self, folder: Path, base: Path | None) -> None:
        if isinstance(self.tokenizer, WritesForDiffusers):
            self.tokenizer.write_adapter(self.model.module, folder, self.dtype)
        else:
            save_adapter(self.model.adapter_weights(), self.model.adapter_configs["default"], folder, base, self.dtype)

    def _written_base(self, path: Path) -> Path:
        if not path.exists():
            with published_folder(path) as folder:
                self._write_whole(folder, torch.float32, merge=False)
                self._write_tokenizer(folder)
        return path

    def _write_whole(self, folder: Path, dtype: torch.dtype, merge: bool) -> None:
        module: Any = self.model.module
        weights = self.model.named_weights(merge)
        is_untied = len(_once_each(weights)) > len(_once_each(self.model.named_weights()))
        parameters = {stock_name(name) for name, _ in module.named_parameters(remove_duplicate=False)}
        casts = {name: dtype for name in parameters & weights.keys() if weights[name].dtype.is_floating_point}
        distinct = weights if is_untied else _once_each(weights)
        if isinstance(self.tokenizer, WritesForDiffusers):
            _write_shards(distinct, casts, folder / "diffusion_pytorch_model", _SHARD_BYTES)
            self.tokenizer.write_config(folder)
        elif not hasattr(module, "save_pretrained"):
            _write_shards(distinct, casts, folder / "model", None)
        elif not self.model.adapter_configs and all(_is_in_memory_as(weights[name], dtype) for name in parameters):
            # It restores the layout of the model's original files.
            module.save_pretrained(folder, state_dict=tree_map_only(Tensor, Tensor.detach, weights))
        else:
            # Some architectures name weights that must not be held in 16 bits.
            wide = [pattern.replace("*", ".*") for pattern in module._get_dtype_plan(dtype)]
            casts |= {name: torch.float32 for name in casts if any(re.search(pattern, name) for pattern in wide)}
            _write_shards(distinct, casts, folder / "model", _SHARD_BYTES)
            _write_config(module, folder, dtype, is_untied)

    def _write_tokenizer(self, folder: Path) -> None:
        if hasattr(self.tokenizer, "save_pretrained"):
            self.tokenizer.save_pretrained(folder)

    def _write_generation_config(self, folder: Path) -> None:
        """A template may end a reply with a token at which the base model's generation would not stop."""
        if (config := deepcopy(ModelInfo(self.model.module).generation_config)) is None:
            return
        ends = [config.eos_token_id] if isinstance(config.eos_token_id, int) else list(config.eos_token_id or ())
        if added := [token for token in self.stop_tokens if token not in ends]:
            config.eos_token_id = ends + added
        # Not save_pretrained, which refuses settings that many published models have.
        config.to_json_file(folder / "generation_config.json")


def _once_each(weights: NamedWeights) -> NamedWeights:
    """Keep a tied weight only under its first name."""
    first_names = {id(value): name for name, value in reversed(weights.items())}
    return {name: value for name, value in weights.items() if first_names[id(value)] == name}


def _is_in_memory_as(value: object, dtype: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.dtype is dtype


def _write_config(module: Any, folder: Path, dtype: torch.dtype, is_untied: bool) -> None:
    config = deepcopy(module.config)
    config.architectures, config.dtype = [type(module).__name__], dtype
    if is_untied:  # Or loading would put the embedding in the place of the head that was trained.
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    config.save_pretrained(folder)


def _write_shards(values: NamedWeights, casts: Mapping[str, torch.dtype], stem: Path, most_bytes: int | None) -> None:
    shards: list[NamedWeights] = [{}]
    size = total = 0
    for name, value in values.items():
        nbytes = value.numel() * casts.get(name, value.dtype).itemsize
        if size and most_bytes and size + nbytes > most_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = value
        size, total = size + nbytes, total + nbytes
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        filename = stem.name + f"-{number:05d}-of-{len(shards):05d}" * (len(shards) > 1) + ".safetensors"
        write_safetensors(shard, stem.with_name(filename), casts)
        files |= dict.fromkeys(shard, filename)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        stem.with_suffix(".safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
