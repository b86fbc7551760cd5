"""Measuring and clipping the gradient."""

from pydantic import PositiveFloat
from torch import Tensor, nn

from recipe_engine.protocols import Callback
from recipe_engine.recipe import BaseRecipe


class GradNorm(Callback):
    """Logs the gradient's norm. It stands in for clipping."""

    def after_backward(self, run: BaseRecipe) -> None:
        parameters = [parameter for parameter in run.model.parameters() if parameter.grad is not None]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        # One at a time, as swapped gradients must be, because CUDA's kernel for many at once sums in another order.
        norm = nn.utils.get_total_norm(gradients, foreach=False)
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
