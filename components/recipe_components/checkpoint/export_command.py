"""Any checkpoint as a stock folder, without the run's data and without the model ever being whole in memory."""

from pathlib import Path
from typing import Any, Literal

from recipe_components.building import BuiltModel, build_model
from recipe_components.checkpoint.manifest import read_manifest
from recipe_components.checkpoint.stored_run import StoredRun, weights_in
from recipe_components.export.hugging_face import HuggingFaceExport
from recipe_engine import Purpose, Recipe, RecipeError
from recipe_engine.assemble import Assembler
from recipe_engine.mesh import DTYPES, choose_mesh


def export_checkpoint(
    run: str | Path,
    to: str | Path,
    *,
    merge: bool = False,
    step: int | str | None = None,
    dtype: Literal["fp32", "bf16", "fp16"] | None = None,
) -> Path:
    """Export a checkpoint as `recipe-run export` does, and return its folder.

    Args:
        run: A run's folder, or one of its checkpoints.
        to: A new or empty folder.
        merge: Write the whole model with its adapter added in, rather than the adapter.
        step: A step's number, or "best". By default, the newest.
        dtype: The type of the weights that are written. By default fp32, or an adapter's own.
    """
    stored, target = StoredRun(run), Path(to).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise RecipeError(f"--to: {to} exists and is not an empty folder, so it is left alone. Name a new one.")
    checkpoint = stored.checkpoint(None if step is None else str(step))
    model, tokenizer = build_for_export(stored.recipe, checkpoint)
    if merge and not model.adapter_configs:
        raise RecipeError("--merge: this run has no adapter, so its export is the whole model anyway. Leave it out.")
    stop_tokens = read_manifest(checkpoint).get("stop_tokens", ())
    export = HuggingFaceExport(model, tokenizer, stop_tokens, DTYPES[dtype] if dtype else None)
    export.write(target, stored.folder / "base_model", merge)
    return checkpoint


def build_for_export(recipe: Recipe, checkpoint: Path) -> tuple[BuiltModel, Any]:
    """Build a checkpoint's model in this process alone. Return it with the processor, or else the tokenizer."""
    parts = Assembler(recipe, choose_mesh("cpu", "fp32"))
    tokenizer = parts.build_tokenizer()
    return build_model(recipe, Purpose.EXPORT, parts, weights_in(checkpoint)), parts.injected["processor"] or tokenizer
