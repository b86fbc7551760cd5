"""From a checked recipe to a finished run."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipe_engine.assemble import Assembler
from recipe_engine.config.loading import check_recipe, python_overrides
from recipe_engine.config.spec import Recipe
from recipe_engine.config.tree import Findings
from recipe_engine.errors import Signalled, first_line
from recipe_engine.mesh import choose_mesh
from recipe_engine.out_of_memory import memory_explained
from recipe_engine.run_folder import RunFolder, claim_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """Where a run is, and the contents of its summary.json."""

    output_dir: Path
    summary: dict[str, Any]


def run(path: str | Path, overrides: Mapping[str, Any] | None = None) -> Result:
    """Train, or resume if the recipe's `output_dir` holds this run.

    Args:
        path: A recipe file, or the name of a bundled recipe.
        overrides: Values by dotted key, such as `{"swap.prefetch": 1}`. None removes a key.

    Raises:
        RecipeError: The recipe, its data or its checkpoint was refused.
        SystemExit: The run has saved and stopped on a signal.
    """
    return launch(check_recipe(path, python_overrides(overrides), Findings(), needs_inputs=True))


def launch(recipe: Recipe) -> Result:
    mesh = choose_mesh(recipe.device, recipe.precision)
    with claim_folder(recipe) as folder:
        parts = Assembler(recipe, mesh, folder.path)
        if folder.was_finished and not folder.changes:
            parts.build("tokenizer")
            folder.check_data({"dataset": parts.build("dataset")})
            log.info(f"This run has already finished, so nothing was changed: {folder.path}")
            return Result(folder.path, folder.previous)
        folder.check_can_continue()
        _train(parts, folder)
        return Result(folder.path, folder.summary)


def _train(parts: Assembler, folder: RunFolder) -> None:
    loop = parts.build("recipe")
    with memory_explained(parts.recipe):
        loop.setup(parts, folder)
    folder.start(parts.mesh, loop.step)
    try:
        with memory_explained(parts.recipe):
            loop.train()
    except BaseException as error:
        with suppress(OSError):  # A full disk must not hide the error that it has caused.
            if isinstance(error, KeyboardInterrupt):
                folder.end("stopped", "interrupted")
            else:
                folder.end("failed", f"{type(error).__name__}: {first_line(error)}")
        raise
    if loop.step < loop.step_scheduler.total_steps:
        folder.end("stopped", loop.step_scheduler.stop_reason, loop.resume_overrides)
    else:
        folder.end("finished", f"all {loop.step} steps are done")
    if loop.stop_signal:
        raise Signalled(loop.stop_signal)
