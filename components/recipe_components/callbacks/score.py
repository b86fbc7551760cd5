"""One validation metric, by which steps are compared."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from recipe_engine import OptionError, Recipe, RecipeError
from recipe_engine.config.spec import split_of
from recipe_engine.declarations import LeftOut
from recipe_engine.errors import suggest
from recipe_engine.metric_names import EVALUATION, headline_metrics, is_lower_better

Mode = Literal["min", "max"]
Results = Mapping[str, Mapping[str, Any]]

# Higher is better for accuracy, F1 and an evaluator's scores, and lower for all else.
BY_METRIC: Any = LeftOut("min")


@dataclass(frozen=True)
class Score:
    """Names a metric of a validation set, which with no `split` is the first, or an evaluator's as `name/metric`."""

    metric: str = "val_loss"
    mode: Mode = BY_METRIC
    split: str | None = None

    def of(self, results: Results) -> float:
        """Return a validation's score, which is lower the better it is. An absent or non-finite metric is the worst."""
        value = self._metrics(results).get(self.metric)
        if not isinstance(value, int | float) or not math.isfinite(value):
            return math.inf
        evaluators = [split.removeprefix(EVALUATION) for split in results if split.startswith(EVALUATION)]
        return value if self.settled(evaluators).mode == "min" else -value

    def settled(self, evaluators: Collection[str]) -> "Score":
        """Return it with the mode that its metric has among these evaluators, if none was named."""
        is_score = self.metric in ("val_accuracy", "val_f1") or self.metric.rpartition("/")[0] in evaluators
        is_score |= self.metric.startswith("reward/") and self.metric != "reward/rejected"
        by_metric: Mode = "max" if is_score and not is_lower_better(self.metric) else "min"
        return replace(self, mode=by_metric) if isinstance(self.mode, LeftOut) else self

    def require_in(self, results: Results, option: str) -> None:
        if self.metric not in (metrics := self._metrics(results)):
            in_full = [name for name in metrics if name.endswith(f"/{self.metric}")]
            hint = suggest(
                self.metric, () if in_full else metrics, f"It gives {', '.join(in_full or metrics) or 'nothing'}."
            )
            raise RecipeError(f"{option} is {self.metric}, which validation does not give.{hint}")

    def basis(self, record: Mapping[str, Any]) -> dict[str, str] | None:
        """Return the hashes of what it is measured on, from a run's summary or a checkpoint's manifest."""
        if self.metric in (own := record.get("evaluator_hashes", {})):
            return {self.metric: own[self.metric]}
        return validation_hashes(record) if "data_hashes" in record else record.get("validation_hashes")

    def _metrics(self, results: Results) -> Mapping[str, Any]:
        first = next((split for split in results if not split.startswith(EVALUATION)), "")
        return {**results.get(self.split or first, {}), **_of_evaluators(results)}


def _of_evaluators(results: Results) -> dict[str, Any]:
    evaluations = (headline_metrics(split, own) for split, own in results.items() if split.startswith(EVALUATION))
    return {name: value for own in evaluations for name, value in own.items()}


def check_validation(
    recipe: Recipe, option: str, split_option: str, split: str | None, metric: str
) -> Iterator[OptionError]:
    splits = [split_of(slot) for slot in recipe.validated_slots]
    if not (splits or metric.rpartition("/")[0] in recipe.evaluator_names or recipe.is_stored):
        yield OptionError(option, "needs a validation set. Add validation_dataset, or dataset.validation_fraction.")
    elif split and split not in splits:
        hint = suggest(split, splits, f"The recipe has {', '.join(splits) or 'none'}.")
        yield OptionError(split_option, f"names no validation set.{hint}")
    scheduler = recipe.specs.get("step_scheduler")
    if scheduler and not (scheduler.settings.get("val_every_steps", 1) or scheduler.settings.get("val_every_epochs")):
        remedy = "Set step_scheduler.val_every_steps or val_every_epochs."
        yield OptionError(option, f"needs validation during the run. {remedy}")


def validation_hashes(summary: Mapping[str, Any]) -> dict[str, str]:
    """Scores can be compared only while these stay the same."""
    return {slot: digest for slot, digest in summary["data_hashes"].items() if slot != "dataset"}
