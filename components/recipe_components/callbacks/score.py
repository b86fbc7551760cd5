"""One validation figure, by which steps are compared."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from recipe_engine.config.spec import Recipe, split_of
from recipe_engine.errors import OptionError, RecipeError, suggest

Mode = Literal["min", "max"]
Results = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Score:
    """With no `split`, the figure is that of the first validation set."""

    metric: str = "val_loss"
    mode: Mode = "min"
    split: str | None = None

    def of(self, results: Results) -> float:
        """Lower is better in either mode. A figure that is absent or not finite is the worst."""
        value = self._figures(results).get(self.metric)
        if not isinstance(value, int | float) or not math.isfinite(value):
            return math.inf
        return value if self.mode == "min" else -value

    def require_in(self, results: Results, option: str) -> None:
        if self.metric not in (figures := self._figures(results)):
            hint = suggest(self.metric, figures, f"It gives {', '.join(figures) or 'nothing'}.")
            raise RecipeError(f"{option} is {self.metric}, which validation does not give.{hint}")

    def _figures(self, results: Results) -> Mapping[str, Any]:
        return results.get(self.split or next(iter(results), ""), {})


def check_validation(recipe: Recipe, option: str, split_option: str, split: str | None) -> Iterator[OptionError]:
    splits = [split_of(slot) for slot in recipe.validated_slots]
    if not splits:
        yield OptionError(option, "needs a validation set. Add validation_dataset, or dataset.validation_fraction.")
    elif split and split not in splits:
        hint = suggest(split, splits, f"The recipe has {', '.join(splits)}.")
        yield OptionError(split_option, f"names no validation set.{hint}")
    scheduler = recipe.specs.get("step_scheduler")
    if scheduler and (scheduler.defaults | scheduler.options).get("val_every_steps", 1) is None:
        yield OptionError(option, "needs validation during the run. Set step_scheduler.val_every_steps.")


def validation_hashes(summary: Mapping[str, Any]) -> dict[str, str]:
    """Scores can be compared only while these stay the same."""
    return {slot: digest for slot, digest in summary["data_hashes"].items() if slot != "dataset"}
