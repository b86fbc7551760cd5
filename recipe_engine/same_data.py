"""Whether a stored run goes on with the examples that it was trained on."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from recipe_engine.config.changes import START_ANEW, Change
from recipe_engine.config.spec import Recipe
from recipe_engine.errors import RecipeError

# Summaries and checkpoints record this. It rises when rows that an earlier version read wrongly get other examples.
DATA_VERSION = 2


def takes_corrected_data(stored: Mapping[str, Any], recipe: Recipe) -> bool:
    """Tell whether the user lets a summary's or a checkpoint's run go on with other examples. That holds only once."""
    return recipe.accept_corrected_data and _is_older(stored)


def with_data_freed(changes: Iterable[Change], stored: Mapping[str, Any], recipe: Recipe) -> list[Change]:
    """A row that is now refused may call for another option of the data set, so those may change with the examples."""
    is_free = takes_corrected_data(stored, recipe)
    return [replace(change, safe=True) if is_free and change.slot == "dataset" else change for change in changes]


def refuse_other_data(
    before: str | None,
    now: str | None,
    stored: Mapping[str, Any],
    recipe: Recipe,
    place: object,
    remedy: str = START_ANEW,
) -> None:
    if not before or before == now or takes_corrected_data(stored, recipe):
        return
    problem = f"dataset: its examples are not those that {place} was trained on."
    if not _is_older(stored):
        raise RecipeError(f"{problem} Restore the data and the tokenizer to go on. {remedy}")
    raise RecipeError(
        f"{problem} If you have changed the data or the tokenizer, restore them. {remedy}",
        "If not, the earlier version that began this run gave some rows the wrong tokens, or left some out. "
        "`recipe-run data` shows the corrected examples. To go on with them from the saved step, "
        "add --accept_corrected_data true",
    )


def _is_older(stored: Mapping[str, Any]) -> bool:
    return stored.get("data_version", 1) < DATA_VERSION
