"""A model as a folder that stock transformers, peft or diffusers loads."""

import json
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from recipe_components.adapters.files import has_adapter, save_adapter
from recipe_components.adapters.merging import dequantized_weights, merged_weights
from recipe_components.models.names import stock_name
from recipe_components.models.placement import home_of, is_offloaded
from recipe_components.models.safetensors_files import write_safetensors
from recipe_components.models.tensor_files import StoredTensor
from recipe_engine.errors import TrainingError
from recipe_engine.files import published_folder
from recipe_engine.recipe import BaseRecipe

_SHARD_BYTES = 5 * 10**9

Values = Mapping[str, Tensor | StoredTensor]


def stop_tokens_of(run: BaseRecipe) -> list[int]:
    return list(getattr(getattr(run.dataloader, "dataset", None), "stop_tokens", ()))


@dataclass
class StockFolder:
    """Writes a piece at a time, so that a swapped model is never whole in memory.

    Attributes:
        tokenizer: Or the processor that has it. That of a diffusion model writes diffusers' own files.
        stop_tokens: Those that the taught replies end with.
    """

    model: Any
    tokenizer: Any
    stop_tokens: Sequence[int]
    dtype: torch.dtype | None

    def write(self, path: Path, base_path: Path, merge: bool = False) -> None:
        """An adapter is useless without its base, so a base that exists nowhere else is written to `base_path`."""
        dtype = self.dtype or torch.float32
        try:
            with published_folder(path) as folder:
                if has_adapter(self.model) and not merge and self._is_diffusers:
                    self._saved_base(base_path)
                    self.tokenizer.write_adapter(self.model, folder, self.dtype)
                elif has_adapter(self.model) and not merge:
                    save_adapter(self.model, folder, self._saved_base(base_path), self.dtype)
                elif self._suits_stock_saving(dtype):
                    self.model.save_pretrained(folder)
                else:
                    self._stream(folder, dtype, merged_weights(self.model) if merge else {})
                self._save_tokenizer(folder)
                self._save_generation_config(folder)
                for step in getattr(self.model, "export_steps", ()):  # A model or a transform may have more to do.
                    step(folder)
        except (OSError, SafetensorError) as error:
            raise TrainingError(f"{path} could not be saved: {error}. Rerun to retry.") from error

    @property
    def _is_diffusers(self) -> bool:
        return hasattr(self.tokenizer, "write_adapter")

    @property
    def _is_transformers(self) -> bool:
        return hasattr(self.model, "save_pretrained") and not self._is_diffusers

    def _suits_stock_saving(self, dtype: torch.dtype) -> bool:
        """It restores the layout of the model's original files, but needs every weight in memory as it is."""
        is_as_wanted = all(item.dtype is dtype and not is_offloaded(item) for item in self.model.parameters())
        return is_as_wanted and self._is_transformers and not has_adapter(self.model)

    def _saved_base(self, path: Path) -> Path | None:
        if getattr(self.model, "name_or_path", None):
            return None
        if not path.exists():
            with published_folder(path) as folder:
                self._stream(folder, torch.float32, {})
                self._save_tokenizer(folder)
        return path

    def _stream(self, folder: Path, dtype: torch.dtype, replacements: Values) -> None:
        model, is_stock = self.model, self._is_transformers
        named = model.state_dict(keep_vars=True).items()
        originals = {
            stock_name(name): item for name, item in named if not re.search(r"\.(lora_|modules_to_save\.)", name)
        }
        is_untied = any(sum(item is originals[name] for item in originals.values()) > 1 for name in replacements)
        values = (
            {name: home_of(item) for name, item in originals.items()} | dequantized_weights(model) | dict(replacements)
        )
        if not is_untied:
            first_names = {id(item): name for name, item in reversed(originals.items())}
            values = {name: item for name, item in values.items() if name in first_names.values()}
        # Some architectures name weights that must not be held in 16 bits.
        wide = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)] if is_stock else []
        casts = {
            name: torch.float32 if any(re.search(pattern, name) for pattern in wide) else dtype
            for name, item in values.items()
            if item.dtype.is_floating_point and isinstance(originals[name], torch.nn.Parameter)
        }
        stem = "diffusion_pytorch_model" if self._is_diffusers else "model"
        _write_shards(values, casts, folder / stem, _SHARD_BYTES if is_stock or self._is_diffusers else None)
        if self._is_diffusers:
            self.tokenizer.write_config(folder)
        if is_stock:
            config = deepcopy(model.config)
            config.architectures, config.dtype = [type(model).__name__], dtype
            if is_untied:  # Or loading would put the embedding in the place of the head that was trained.
                config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            config.save_pretrained(folder)

    def _save_tokenizer(self, folder: Path) -> None:
        if hasattr(self.tokenizer, "save_pretrained"):
            self.tokenizer.save_pretrained(folder)

    def _save_generation_config(self, folder: Path) -> None:
        """A template may end a reply with a token at which the base model's generation would not stop."""
        config: Any = deepcopy(getattr(self.model, "generation_config", None))
        if config is None:
            return
        ends = [config.eos_token_id] if isinstance(config.eos_token_id, int) else list(config.eos_token_id or ())
        if added := [token for token in self.stop_tokens if token not in ends]:
            config.eos_token_id = ends + added
        # Not save_pretrained, which refuses settings that many published models have.
        config.to_json_file(folder / "generation_config.json")


def _write_shards(values: Values, casts: Mapping[str, torch.dtype], stem: Path, most_bytes: int | None) -> None:
    shards: list[dict[str, Tensor | StoredTensor]] = [{}]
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
