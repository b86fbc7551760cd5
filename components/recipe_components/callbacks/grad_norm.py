"""Measuring and clipping the gradient."""

import math

from pydantic import PositiveFloat
from torch import Tensor, nn

from recipe_engine.errors import TrainingError
from recipe_engine.protocols import Callback
from recipe_engine.recipe import BaseRecipe


class GradNorm(Callback):
    """Logs the gradient's norm, and keeps a step that is not finite from the weights. It stands in for clipping."""

    def after_backward(self, run: BaseRecipe) -> None:
        parameters = [parameter for parameter in run.model.parameters() if parameter.grad is not None]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        # One at a time, as swapped gradients must be, because CUDA's kernel for many at once sums in another order.
        norm = nn.utils.get_total_norm(gradients, foreach=False)
        loss = run.metrics.read()["loss"]
        if not (math.isfinite(loss) and norm.isfinite()):
            raise TrainingError(
                f"Step {run.step} has a loss of {loss:.4g} and a gradient norm of {float(norm):.4g}, so it was not "
                "applied. Try a lower optimizer.lr or a wider precision. Earlier checkpoints are untouched."
            )
        run.metrics.record({"grad_norm": norm})
        self.limit(parameters, norm)

    def limit(self, parameters: list[nn.Parameter], norm: Tensor) -> None:
        return None


class ClipGradNorm(GradNorm):
    """Scale the step's whole gradient down when its norm is too large.

    Args:
        max_norm: The largest norm that is let through.
    """

    def __init__(self, max_norm: PositiveFloat = 1.0) -> None:
        self.max_norm = max_norm

    def limit(self, parameters: list[nn.Parameter], norm: Tensor) -> None:
        nn.utils.clip_grads_with_norm_(parameters, self.max_norm, norm)
