"""Measuring and clipping the gradient."""

import math

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from recipe_components.models.shards import is_copy
from recipe_engine.mesh import local_part
from recipe_engine.protocols import Callback
from recipe_engine.recipe import BaseRecipe


class GradNorm(Callback):
    """Logs the gradient's norm. It stands in for clipping."""

    def after_backward(self, run: BaseRecipe) -> None:
        gradients = {item: local_part(item.grad) for item in run.model.parameters() if item.grad is not None}
        counted = [gradient for parameter, gradient in gradients.items() if not is_copy(parameter)]
        # One at a time, as swapped gradients must be, because CUDA's kernel for many at once sums in another order.
        norm = nn.utils.get_total_norm(counted, foreach=False)
        if run.mesh.ranks.count > 1:
            norm = torch.tensor(math.hypot(*run.mesh.ranks.gather(float(norm))))
        run.metrics.record({"grad_norm": norm})
        self.limit(list(gradients.values()), norm)

    def limit(self, gradients: list[Tensor], norm: Tensor) -> None:
        return None


class ClipGradNorm(GradNorm):
    """Scale the step's whole gradient down when its norm is too large.

    Args:
        max_norm: The largest norm that is let through.
    """

    def __init__(self, max_norm: PositiveFloat = 1.0) -> None:
        self.max_norm = max_norm

    def limit(self, gradients: list[Tensor], norm: Tensor) -> None:
        """As torch's own clipping does it, which cannot take shards and whole tensors together."""
        factor = (self.max_norm / (norm + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            gradient.mul_(factor)
