"""What is refused among the checkpointer's options."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from recipe_components.callbacks.score import check_validation
from recipe_components.checkpoint.restoring import FRESH_OPTIMIZER
from recipe_engine import OptionError, Recipe
from recipe_engine.config.changes import Change
from recipe_engine.errors import NoEffect


def check_checkpoint_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
    if options["keep_best"]:
        yield from check_validation(recipe, "keep_best", "best_split", options["best_split"], options["best_metric"])
    for needed, dependents in (
        ("keep_best", {"best_metric": "val_loss", "best_mode": "min", "best_split": None}),
        ("restore_from", {"restore": "all"}),
    ):
        for option, default in dependents.items():
            if not options[needed] and options[option] != default:
                yield OptionError(option, f"has no effect without {needed}. Set that too, or remove this.")
    is_remote = options["remote"] or "://" in (options["restore_from"] or "")
    if options["remote_options"] and not is_remote:
        yield NoEffect("remote_options", "has no effect without a URL in remote or restore_from.")
    if options["remote_retries"] != 5 and not options["remote"]:
        yield NoEffect("remote_retries", "has no effect without remote. Set that too, or remove this.")


def refuse_ignored_source(source: str, changes: Sequence[Change], newest: Path) -> None:
    """Refuse a new wish to start from elsewhere, in a run that resumes from a checkpoint of its own."""
    is_there = "://" in source or Path(source).exists()

    def is_new(change: Change) -> bool:
        if change.key == "checkpoint.restore_from":
            # A source that is gone reads as a change too, because its path can no longer be made absolute.
            return is_there or Path(str(change.old)).name != Path(source).name
        return change.key == "checkpoint.restore" and change.new == FRESH_OPTIMIZER

    if any(map(is_new, changes)):
        raise OptionError(
            "restore_from",
            "would be ignored: this run has checkpoints. Give another --output_dir, or --checkpoint.restore_from null "
            f"to go on. To go back within this run, name one of its own, such as {newest}, with checkpoint.restore "
            f"all or {FRESH_OPTIMIZER}.",
        )
