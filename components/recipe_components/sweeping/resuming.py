"""What a sweep's folder holds already: which runs are done, and whether the others can go on."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from recipe_components.sweeping.checking import Run, check_each, recipe_hash
from recipe_components.sweeping.record import RECORD, Status
from recipe_engine import RecipeError
from recipe_engine.assemble import Assembler
from recipe_engine.config.changes import RATE_SLOTS
from recipe_engine.errors import some
from recipe_engine.files import keep_aside
from recipe_engine.mesh import choose_mesh
from recipe_engine.run_folder import RunFolder
from recipe_engine.run_records import is_run
from recipe_engine.same_base import do_without_base, hold_commits

log = logging.getLogger(__name__)

_BOTH = "To compare the old value with the new, give both as choices."


def refuse_other_contents(folder: Path, runs: Sequence[Run]) -> None:
    """Accept an empty folder or a sweep's. One that has lost its record is known by the names of its runs."""
    names = sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith("."))
    if is_run(folder):
        raise RecipeError(
            f"{folder} is a run's folder, so it is left alone. Give the sweep an --output_dir of its own."
        )
    if names and RECORD not in names and not any(is_run(folder / run.line.folder) for run in runs):
        raise RecipeError(
            f"{folder} holds {some(names)} and is not a sweep's folder, so it is left alone. Give another --output_dir."
        )


def look_at_folders(folder: Path, runs: Sequence[Run]) -> None:
    """Check each run in its own folder as a resume would, and set its line to what is found there."""
    changes: dict[str, None] = {}
    same_data: set[tuple[str, str | None]] = set()

    def look(run: Run) -> None:
        run.check(path := folder / run.line.folder)
        if not path.exists():
            return
        stored = stored_run(run, path)
        for change in stored.changes:
            if change.slot in RATE_SLOTS:  # A run allows this, but would then be no fair match for a new one.
                raise RecipeError(f"{change}, so runs that have begun could not be compared with the rest.", _BOTH)
            changes[str(change)] = None
        run.line.metrics = stored.previous.get("metrics", {})
        if status := final_status(stored):
            run.line.status, run.line.reason = status, stored.previous.get("reason")
            data = recipe_hash(run.recipe, ["dataset"]), stored.previous.get("data_hashes", {}).get("dataset")
            if data not in same_data:
                _check_data(stored)
                same_data.add(data)

    check_each(runs, look)
    for change in changes:
        log.warning(f"{change}; the runs go on with that.")


def stored_run(run: Run, path: Path) -> RunFolder:
    stored = RunFolder(path, run.recipe, is_writer=False)
    stored.changes = [change for change in stored.changes if change.key != "device"]
    return stored


def final_status(stored: RunFolder) -> Status | None:
    """Return how the run has ended, if starting it again would change nothing."""
    if stored.is_complete:
        return "finished"
    return "stopped_early" if status_in(stored.previous) == "stopped_early" and not stored.changes else None


def status_in(summary: Mapping[str, Any]) -> Status:
    if summary.get("status") == "finished":
        return "finished"
    return "stopped_early" if summary.get("stays_stopped") else "stopped"


def clear_for_new_start(run: Run, path: Path) -> None:
    """Set aside the half-trained result of a run that saves no checkpoints, which could otherwise never finish."""
    if path.is_dir() and "checkpoint" not in run.recipe.specs:
        stored = stored_run(run, path)
        if stored.has_results and not stored.has_checkpoints and status_in(stored.previous) == "stopped":
            keep_aside(path, path, "was stopped and has no checkpoint, so it starts over")


def _check_data(stored: RunFolder) -> None:
    """Refuse a finished run whose examples have changed. No process is started for it, so no other check would."""
    hold_commits(stored.recipe, bases := stored.previous.get("bases", {}))
    do_without_base(stored.recipe, bases, stored.path)
    parts = Assembler(stored.recipe, choose_mesh("cpu", "fp32"), stored.path)
    parts.build_tokenizer()
    stored.check_data({"dataset": parts.build("dataset")})
