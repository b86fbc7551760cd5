"""Stopping when validation no longer improves."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from recipe_components.callbacks.score import BY_METRIC, Mode, Score, check_validation
from recipe_engine import BaseRecipe, Callback, OptionError, Recipe


class EarlyStopping(Callback):
    """Save and stop after several validations in a row that do not beat the best. A rerun stays stopped.

    Args:
        patience: How many such validations end the run.
        min_delta: How much better a metric must be to count.
        metric: A key of the validation log, or an evaluator's metric, such as `task/exact_match`.
        mode: Whether a lower or a higher metric is better. By default higher for accuracy, F1, rewards and an
            evaluator's scores, and else lower.
        split: `validation` or `validation_<name>`. By default, the first set.
    """

    def __init__(
        self,
        recipe: Recipe | None,
        patience: PositiveInt = 3,
        min_delta: NonNegativeFloat = 0.0,
        metric: str = "val_loss",
        mode: Mode = BY_METRIC,
        split: str | None = None,
    ) -> None:
        self.patience = patience
        self.min_delta = min_delta
        self.score = Score(metric, mode, split).settled(recipe.evaluator_names if recipe else ())
        self.best = math.inf
        self.misses = 0
        self.hashes: dict[str, str] = {}

    def on_start(self, run: BaseRecipe) -> None:
        """A kill just after the last save must not lead to more steps than an unbroken run takes."""
        if self.hashes != (hashes := self.score.basis(run.summary) or {}):
            self.best, self.misses, self.hashes = math.inf, 0, hashes
        self._stop_if_stalled(run)

    def after_validation(self, run: BaseRecipe) -> None:
        self.score.require_in(run.validation, f"{run.callbacks.path_of(self)}.metric")
        if (score := self.score.of(run.validation)) < self.best - self.min_delta:
            self.best, self.misses = score, 0
        else:
            self.misses += 1
        self._stop_if_stalled(run)

    def _stop_if_stalled(self, run: BaseRecipe) -> None:
        if self.misses >= self.patience:
            run.step_scheduler.stop(f"{self.score.metric} has not improved in {self.misses} validations")
            run.resume_overrides = (f"--{run.callbacks.path_of(self)}", "null")

    def state_dict(self) -> dict[str, Any]:
        return {"score": asdict(self.score), "best": self.best, "misses": self.misses, "hashes": self.hashes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["score"] == asdict(self.score):
            self.best, self.misses, self.hashes = state["best"], state["misses"], state["hashes"]

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        return check_validation(recipe, "", "split", options["split"], options["metric"])
