"""Keeps a step whose loss or gradient is infinite or NaN from the weights."""

import logging
import math

from pydantic import PositiveInt
from torch import nn

from recipe_components.models.rewind import Rewind
from recipe_engine import BaseRecipe, Callback, TrainingError
from recipe_engine.errors import ABOUT_ONE_RANK

log = logging.getLogger(__name__)


class SkipNonFinite(Callback):
    """Take such a step's gradients away, so that the optimizer changes nothing. The data and the schedule move on.

    Args:
        max_in_a_row: End the run with an error at this many such steps in a row. 1 ends it at the first.
    """

    def __init__(self, model: nn.Module, max_in_a_row: PositiveInt = 5) -> None:
        self.max_in_a_row = max_in_a_row
        self.rewind = Rewind(model)
        self.skipped = self.in_a_row = 0

    def on_start(self, run: BaseRecipe) -> None:
        run.summary["skipped_steps"] = self.skipped

    def before_step(self, run: BaseRecipe) -> None:
        self.rewind.mark()

    def after_backward(self, run: BaseRecipe) -> None:
        metrics = run.metrics.read()
        loss, norm = metrics["loss"], metrics.get("grad_norm", 0.0)
        if math.isfinite(loss) and math.isfinite(norm):
            self.in_a_row = 0
            return
        self.rewind.to_mark()
        run.optimizer.zero_grad()
        self.in_a_row += 1
        self.skipped = run.summary["skipped_steps"] = self.skipped + 1
        run.metrics.record({"non_finite/skipped_steps": self.skipped})
        finding = f"Step {run.step} has a loss of {loss:.4g} and a gradient norm of {norm:.4g}, so it was not applied."
        if self.in_a_row >= min(self.max_in_a_row, run.step_scheduler.total_steps):
            raise TrainingError(
                f"{finding} That makes {self.in_a_row} in a row. Try a lower optimizer.lr or a wider precision, "
                "or look for a fault in the data. Checkpoints are untouched."
            )
        if run.mesh.round_length:
            log.warning(f"On rank {run.mesh.ranks.rank}: {finding}", extra=ABOUT_ONE_RANK)
        else:
            log.warning(finding)

    def state_dict(self) -> dict[str, int]:
        return {"skipped": self.skipped, "in_a_row": self.in_a_row}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.skipped, self.in_a_row = state["skipped"], state["in_a_row"]
