"""Measuring and clipping the gradient."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from recipe_components.models.placement import placement_of
from recipe_engine import BaseRecipe, Callback, OptionError, Recipe
from recipe_engine.config.traits import LOCAL_STEPS, OWN_SYNC
from recipe_engine.mesh import local_part


class GradNorm(Callback):
    """Logs the gradient's norm. It stands in for clipping.

    Where the replicas' gradients are never summed, it is the root mean square of their norms.
    """

    def after_backward(self, run: BaseRecipe) -> None:
        if "grad_norm" in run.metrics.values:  # An optimizer has used the gradients already, and has measured them.
            return
        gradients = {item: local_part(item.grad) for item in run.model.parameters() if item.grad is not None}
        counted = [gradient for parameter, gradient in gradients.items() if not placement_of(parameter).is_copy]
        # One at a time, as swapped gradients must be, because CUDA's kernel for many at once sums in another order.
        norm = nn.utils.get_total_norm(counted, foreach=False)
        if (ranks := run.mesh.step_ranks).count > 1:
            replicas = 1 if run.mesh.sums_replicas else run.mesh.size("dp_replicate")
            norm = torch.tensor(math.hypot(*ranks.gather(float(norm))) / math.sqrt(replicas))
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
        """Clip as torch does. Its own function cannot take shards and whole tensors together."""
        factor = (self.max_norm / (norm + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            gradient.mul_(factor)

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        if recipe.provides(OWN_SYNC) and not recipe.provides(LOCAL_STEPS):
            problem = "needs the sum of the replicas' gradients, which this optimizer never forms."
            yield OptionError("", f"{problem} Use --clip_grad_norm null.")
