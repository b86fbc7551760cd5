"""Logs what only the optimizer knows of a step."""

from collections import defaultdict
from typing import Any

from torch.optim import Adafactor

from recipe_components.optim.adaptive import EFFECTIVE_LR
from recipe_components.optim.base import parameters_of
from recipe_components.optim.local_steps import LocalSteps
from recipe_components.optim.per_parameter import PerParameter
from recipe_engine import BaseRecipe, Callback
from recipe_engine.abilities import ReportsMetrics


class OptimizerFigures(Callback):
    """Log an adaptive optimizer's own rate, and whatever else its `take_figures` returns, such as the bytes sent."""

    def after_backward(self, run: BaseRecipe) -> None:
        # Before the step, which changes the rate that it has used.
        run.metrics.record(_metrics_of(run.optimizer, _found_rate))

    def after_step(self, run: BaseRecipe) -> None:
        run.metrics.record(_metrics_of(run.optimizer, _own_metrics))

    def before_step(self, run: BaseRecipe) -> None:
        _metrics_of(run.optimizer, _own_metrics)  # Any that are left are those of a trial.


def _own_metrics(optimizer: Any) -> dict[str, Any]:
    return dict(optimizer.take_figures()) if isinstance(optimizer, ReportsMetrics) else {}


def _found_rate(optimizer: Any) -> dict[str, Any]:
    """Prodigy and D-Adaptation multiply `lr` by their estimate `d`. torch's Adafactor has a `d` that is none."""
    group = optimizer.param_groups[0]
    is_estimated = "d" in group and not isinstance(optimizer, Adafactor)
    return {EFFECTIVE_LR: group["d"] * group["lr"]} if is_estimated else {}


def _metrics_of(optimizer: Any, read: Any) -> dict[str, Any]:
    """Read an optimizer's metrics. Those of optimizers for one parameter each are averaged over the weights."""
    if isinstance(optimizer, LocalSteps):
        return read(optimizer) | _metrics_of(optimizer.inner, read)
    if not isinstance(optimizer, PerParameter):
        return read(optimizer)
    totals: dict[str, Any] = defaultdict(float)
    weights = sum(parameter.numel() for parameter in parameters_of(optimizer))
    for parameter, inner in optimizer.optimizers.items():
        for name, metric in _metrics_of(inner, read).items():
            totals[name] += metric * (parameter.numel() / weights)
    return totals
