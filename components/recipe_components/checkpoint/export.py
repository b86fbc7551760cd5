"""The run's result, as a folder that stock libraries load."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from recipe_components.adapters.files import has_adapter, save_adapter
from recipe_components.models.names import stock_name
from recipe_components.models.placement import home_of, is_offloaded
from recipe_components.models.safetensors_files import write_safetensors
from recipe_engine.errors import TrainingError
from recipe_engine.files import published_folder
from recipe_engine.protocols import Callback
from recipe_engine.recipe import BaseRecipe

_STREAMED_SHARD_BYTES = 5 * 10**9


class ModelExport(Callback):
    """Write `model/` when the run finishes or stops: the adapter if there is one, else the whole model.

    An adapter is useless without its base, so a base that exists nowhere else is written to `base_model/`.
    """

    def on_close(self, run: BaseRecipe) -> None:
        if run.error is not None:
            return
        try:
            with published_folder(run.output_dir / "model") as folder:
                if has_adapter(run.model):
                    save_adapter(run.model, folder, _saved_base(run))
                else:
                    _save_whole(run.model, folder)
                _save_tokenizer(run, folder)
                _save_generation_config(run, folder)
        except (OSError, SafetensorError) as error:
            raise TrainingError(f"{run.output_dir / 'model'} could not be saved: {error}. Rerun to retry.") from error


def _save_tokenizer(run: BaseRecipe, folder: Path) -> None:
    if hasattr(run.tokenizer, "save_pretrained"):
        run.tokenizer.save_pretrained(folder)


def _save_generation_config(run: BaseRecipe, folder: Path) -> None:
    """A template may end a reply with a token at which the base model's generation would not stop."""
    config: Any = deepcopy(getattr(run.model, "generation_config", None))
    if config is None:
        return
    ends = [config.eos_token_id] if isinstance(config.eos_token_id, int) else list(config.eos_token_id or ())
    taught = getattr(getattr(run.dataloader, "dataset", None), "stop_tokens", ())
    if added := [token for token in taught if token not in ends]:
        config.eos_token_id = ends + added
    # Not save_pretrained, which refuses settings that many published models have.
    config.to_json_file(folder / "generation_config.json")


def _saved_base(run: BaseRecipe) -> Path | None:
    if getattr(run.model, "name_or_path", None):
        return None
    path = run.output_dir / "base_model"
    if not path.exists():
        with published_folder(path) as folder:
            _stream(run.model, folder)
            _save_tokenizer(run, folder)
    return path


def _save_whole(model: Any, folder: Path) -> None:
    if hasattr(model, "save_pretrained") and not any(map(is_offloaded, model.parameters())):
        model.save_pretrained(folder)
    else:
        _stream(model, folder)


def _stream(model: Any, folder: Path) -> None:
    """The model less any adapter, a piece at a time, so that a swapped one is never whole in memory."""
    shards: list[dict[str, Tensor]] = [{}]
    seen: set[Tensor] = set()
    size = total = 0
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor in seen or ".lora_" in name or ".modules_to_save." in name:
            continue
        if size and size + tensor.nbytes > _STREAMED_SHARD_BYTES and hasattr(model, "save_pretrained"):
            shards.append({})
            size = 0
        shards[-1][stock_name(name)] = tensor
        seen.add(tensor)
        size, total = size + tensor.nbytes, total + tensor.nbytes
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        filename = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        write_safetensors({name: home_of(tensor) for name, tensor in shard.items()}, folder / filename)
        files |= dict.fromkeys(shard, filename)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
    if hasattr(model, "save_pretrained"):
        model.config.architectures, model.config.dtype = [type(model).__name__], model.dtype
        model.config.save_pretrained(folder)
