"""Dynamic loss scaling, which keeps small fp16 gradients from rounding to zero."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from recipe_engine.mesh import local_part
from recipe_engine.ranks import Ranks

_STEPS_BEFORE_GROWTH = 2000
_SMALLEST = 2.0**-8


@dataclass
class LossScale:
    """Always a power of two, so that scaling and unscaling round nothing."""

    value: float = 2.0**16
    good_steps: int = 0
    halvings: int = 0

    def unscale(self, parameters: Iterable[Tensor], loss: Tensor, ranks: Ranks) -> bool:
        """Divide the gradients by the scale. False if they overflowed and a lower scale, now set, may help."""
        gradients = [local_part(parameter.grad) for parameter in parameters if parameter.grad is not None]
        is_finite = ranks.all(
            bool(
                nn.utils.get_total_norm(
                    [item for item in gradients if item.numel()], math.inf, foreach=False
                ).isfinite()
            )
        )
        if not is_finite and loss.isfinite() and self.value > _SMALLEST:
            self.value, self.good_steps, self.halvings = self.value / 2, 0, self.halvings + 1
            return False
        if not is_finite:  # The step will be skipped. Its fault was not the scale's, which later steps need back.
            self.value *= 2**self.halvings
        self.halvings = 0
        for gradient in gradients:
            gradient /= self.value
        self.good_steps += 1
        if self.good_steps == _STEPS_BEFORE_GROWTH:
            self.value, self.good_steps = self.value * 2, 0
        return True
