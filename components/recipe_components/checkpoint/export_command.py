"""Any checkpoint as a stock folder, without the run's data and without the model ever being whole in memory."""

import json
import logging
from pathlib import Path
from typing import Literal

from recipe_components.adapters.files import has_adapter
from recipe_components.callbacks.score import Score, validation_hashes
from recipe_components.checkpoint.manifest import read_manifest
from recipe_components.checkpoint.rebuilding import rebuild
from recipe_components.checkpoint.shelf import Shelf, checkpoint_in, name_of, step_of
from recipe_components.checkpoint.stock_folder import StockFolder
from recipe_engine.config.loading import check_recipe, python_overrides
from recipe_engine.config.spec import Recipe
from recipe_engine.config.tree import Findings
from recipe_engine.errors import RecipeError, some
from recipe_engine.mesh import DTYPES

log = logging.getLogger(__name__)


def export_checkpoint(
    run: str | Path,
    to: str | Path,
    *,
    merge: bool = False,
    step: int | str | None = None,
    dtype: Literal["fp32", "bf16", "fp16"] | None = None,
) -> Path:
    """What `recipe-run export` does. Returns the checkpoint that was exported.

    Args:
        run: A run's folder, or one of its checkpoints.
        to: A new or empty folder.
        merge: Write the whole model with its adapter added in, rather than the adapter.
        step: A step's number, or "best". By default, the newest.
        dtype: The type of the weights that are written. By default fp32, or an adapter's own.
    """
    source, target = Path(run).expanduser().resolve(), Path(to).expanduser().resolve()
    folder = run_folder_of(source, run)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise RecipeError(f"--to: {to} exists and is not an empty folder, so it is left alone. Name a new one.")
    if step is not None and source != folder:
        raise RecipeError(f"--step: {run} is a checkpoint already. Name the run's folder, or leave --step out.")
    recipe = read_recipe(folder)
    checkpoint = choose_checkpoint(source, None if step is None else str(step), recipe)
    model, tokenizer = rebuild(recipe, checkpoint, folder)
    if merge and not has_adapter(model):
        raise RecipeError("--merge: this run has no adapter, so its export is the whole model anyway. Leave it out.")
    stop_tokens = read_manifest(checkpoint).get("stop_tokens", ())
    StockFolder(model, tokenizer, stop_tokens, DTYPES[dtype] if dtype else None).write(
        target, folder / "base_model", merge
    )
    return checkpoint


def run_folder_of(source: Path, typed: object) -> Path:
    folder = source.parent.parent if source.parent.name == "checkpoints" else source
    if not (folder / "recipe.yaml").is_file() or not (folder / "summary.json").is_file():
        raise RecipeError(f"{typed} is not a run's folder, or a checkpoint in one. Name the run's output_dir.")
    return folder


def read_recipe(folder: Path) -> Recipe:
    """Without the parts that may ask for secrets or for libraries that only training needs."""
    overrides = dict.fromkeys(("loggers", "callbacks", "distributed"))
    overrides |= {f"checkpoint.{name}": None for name in ("remote", "remote_options", "restore_from", "restore")}
    return check_recipe(folder / "recipe.yaml", python_overrides(overrides), Findings(), needs_inputs=None)


def choose_checkpoint(source: Path, step: str | None, recipe: Recipe) -> Path:
    shelf = Shelf(source)
    if step == "best":
        options = recipe.specs["checkpoint"].options if "checkpoint" in recipe.specs else {}
        score = Score(**{key.removeprefix("best_"): item for key, item in options.items() if key.startswith("best_")})
        summary = json.loads((source / "summary.json").read_text(encoding="utf-8"))
        if not (ranked := shelf.ranked(score, validation_hashes(summary))):
            raise RecipeError(
                "--step best: no checkpoint is of a validated step. In a new run, set checkpoint.keep_best."
            )
        source, best = next(iter(ranked)), summary["best_validation"]
        if score == Score() and best and best["step"] != step_of(source.name):
            log.warning(f"Step {best['step']} validated best, but has no checkpoint here. The best that has is used.")
    elif step is not None:
        source = shelf.folder / name_of(int(step)) if step.isdigit() else shelf.folder / step
        if source not in shelf.saved():
            steps = some((str(step_of(path.name)) for path in reversed(shelf.saved())), 10) or "none"
            raise RecipeError(f"--step: the run has no checkpoint of step {step}. It has {steps}.")
    if not (checkpoint := checkpoint_in(source)):
        raise RecipeError(f"{source} has no checkpoint. The result of a run with `checkpoint: null` is its model/.")
    return checkpoint
