"""Any checkpoint as a stock folder, without the run's data and without the model ever being whole in memory."""

import shutil
from pathlib import Path
from typing import Literal

from recipe_components.building import BuiltModel, build_model
from recipe_components.checkpoint.manifest import read_manifest
from recipe_components.checkpoint.stored_run import StoredRun, stored_run, weights_in
from recipe_components.checkpoint.stored_tokenizer import Readers, readers_at
from recipe_components.export.comfyui import export_comfyui
from recipe_components.export.hugging_face import HuggingFaceExport
from recipe_components.export.quantizations import K_TYPES, QUANTIZATIONS
from recipe_components.export.trained import Trained
from recipe_engine import Purpose, Recipe, RecipeError
from recipe_engine.assemble import Assembler
from recipe_engine.files import with_home
from recipe_engine.mesh import DTYPES, choose_mesh


def export_checkpoint(
    run: str | Path | StoredRun,
    to: str | Path,
    *,
    merge: bool = False,
    step: int | str | None = None,
    dtype: Literal["fp32", "bf16", "fp16"] | None = None,
    format: Literal["hf", "gguf", "comfyui"] = "hf",
    quantize: str | None = None,
    with_base: bool = False,
    accept_changed_base: bool = False,
) -> Path:
    """Export a checkpoint as `recipe-run export` does, short of verifying it, and return the checkpoint's folder.

    Args:
        run: A run's folder, or one of its checkpoints.
        to: A new or empty folder.
        merge: Write the whole model with its adapter added in, rather than the adapter.
        step: A step's number, or "best". By default, the newest.
        dtype: The type of the weights that are written. By default fp32, or an adapter's own.
        format: A folder for transformers, peft or diffusers, one for llama.cpp and Ollama, or one for ComfyUI.
        quantize: For GGUF, the type of the weights, such as q8_0. By default f16.
        with_base: For a GGUF LoRA, write its base beside it.
        accept_changed_base: Go on with the base model as it is now, though the run was trained on another.
    """
    _check_format(format, quantize, dtype, with_base)
    stored, target = stored_run(run, accept_changed_base), with_home(to).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise RecipeError(f"--to: {to} exists and is not an empty folder, so it is left alone. Name a new one.")
    checkpoint = stored.checkpoint(None if step is None else str(step))
    trained = trained_at(stored, checkpoint)
    if merge and not trained.model.adapter_configs:
        raise RecipeError("--merge: this run has no adapter, so its export is the whole model anyway. Leave it out.")
    if with_base and (merge or not trained.model.adapter_configs):
        raise RecipeError("--with-base is for an adapter, and this export is a whole model. Leave it out.")
    if format == "gguf":
        from recipe_components.export.gguf.export import export_gguf

        export_gguf(trained, target, merge, quantize or "f16", with_base)
    elif format == "comfyui":
        export_comfyui(trained, target, merge, DTYPES[dtype] if dtype else None)
    else:
        HuggingFaceExport(trained, DTYPES[dtype] if dtype else None).write(target, merge)
    return checkpoint


def _check_format(format: str, quantize: str | None, dtype: str | None, with_base: bool) -> None:
    if format not in ("hf", "gguf", "comfyui"):
        raise RecipeError(f"--format must be hf, gguf or comfyui, not {format}.")
    if format != "gguf" and (quantize or with_base):
        raise RecipeError(f"{'--quantize' if quantize else '--with-base'} is for GGUF. Add --format gguf.")
    if format == "gguf" and dtype:
        raise RecipeError(f"--dtype is for --format hf. Use --quantize {dtype.replace('fp', 'f')}.")
    if quantize and quantize not in QUANTIZATIONS:
        raise RecipeError(f"--quantize must be one of {', '.join(QUANTIZATIONS)}, not {quantize}.")
    if quantize in K_TYPES and not shutil.which("llama-quantize"):
        raise RecipeError(
            f"--quantize {quantize} needs llama.cpp's llama-quantize, which is not on the PATH. Install llama.cpp "
            "(`brew install llama.cpp`, or from conda-forge), or choose q8_0 or q4_0."
        )


def trained_at(run: StoredRun, checkpoint: Path) -> Trained:
    base, manifest = run.checked_base(checkpoint), read_manifest(checkpoint)
    readers = readers_at(run, checkpoint)
    return Trained(
        build_for_export(run.recipe, checkpoint, readers),
        *readers,
        run.recipe,
        run.folder,
        manifest["step"],
        manifest.get("stop_tokens", ()),
        run.summary.get("prompt_style", {}),
        base,
    )


def build_for_export(recipe: Recipe, checkpoint: Path, readers: Readers) -> BuiltModel:
    """Build a checkpoint's model in this process alone."""
    parts = Assembler(recipe, choose_mesh("cpu", "fp32"))
    parts.injected |= readers._asdict()
    return build_model(recipe, Purpose.EXPORT, parts, weights_in(checkpoint))
