"""What a run will write, and where."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from recipe_components.planning.rehearsal import Rehearsal
from recipe_engine.mesh import DTYPES


class Writing(NamedTuple):
    what: str
    folder: Path
    nbytes: int


def writings(rehearsal: Rehearsal, state_per_weight: float, in_store: int) -> Iterator[Writing]:
    specs, folder = rehearsal.recipe.specs, rehearsal.parts.offers["output_dir"]
    if download := _download(rehearsal):
        yield download
    if rehearsal.packed:
        yield Writing("the quantized weights", rehearsal.quantization.folder, sum(rehearsal.packed.values()))
    if in_store and rehearsal.swap.store.kind == "disk":  # Each replica has its own.
        yield Writing(
            "swap's working file", rehearsal.swap.store.folder, in_store * rehearsal.mesh.size("dp_replicate")
        )
    trained = [parameter for parameter in rehearsal.run.model.parameters() if parameter.requires_grad]
    if "checkpoint" in specs:
        count = _checkpoints_at_once(rehearsal.run.step_scheduler, specs["checkpoint"].options)
        each = sum(parameter.nbytes for parameter in trained) * (1 + state_per_weight)
        yield Writing(f"{count:,} checkpoint{'s' * (count > 1)}", folder, round(count * each))
    if "callbacks.export" in specs:
        count = sum(parameter.numel() for parameter in trained) if "peft" in specs else rehearsal.own_weights
        dtype = DTYPES[specs["callbacks.export"].options.get("dtype") or "fp32"]
        yield Writing("the result", folder, count * dtype.itemsize)


def _download(rehearsal: Rehearsal) -> Writing | None:
    from huggingface_hub import constants, try_to_load_from_cache

    options = rehearsal.recipe.specs["model"].options
    name = options.get("pretrained_model_name_or_path")
    if not name or Path(name).is_dir() or options.get("random_weights"):
        return None
    folder = Path(options.get("cache_dir") or constants.HF_HUB_CACHE)
    config = try_to_load_from_cache(name, "config.json", folder, options.get("revision"))
    files = Path(config).parent.glob("*") if isinstance(config, str) else ()
    here = sum(path.stat().st_size for path in files if path.suffix in (".safetensors", ".bin"))
    whole = rehearsal.own_weights * (rehearsal.file_dtype or DTYPES["bf16"]).itemsize
    return Writing("the download", folder, whole - here) if whole > here else None


def _checkpoints_at_once(scheduler: Any, options: dict[str, Any]) -> int:
    """The oldest is removed only once a new one is whole. Those that a clock or a signal asks for are not known."""
    total, every = scheduler.total_steps, getattr(scheduler, "ckpt_every_steps", None)
    saves = math.ceil(total / every) if every else 1
    if epochs := getattr(scheduler, "ckpt_every_epochs", None):
        saves += (scheduler.sizes.span_of(total).epoch - 1) // epochs
    best = options.get("keep_best", 0)
    return min(saves + best, (options.get("keep_last") or saves) + best + 1)
