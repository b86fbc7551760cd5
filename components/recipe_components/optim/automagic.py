"""Automagic: a rate for each weight, which finds itself."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from recipe_components.optim.adaptive import Adaptive, bumped, take_in
from recipe_components.optim.base import Group, Share
from recipe_components.optim.whole import Whole
from recipe_engine import OptionError, Recipe
from recipe_engine.mesh import local_part

log = logging.getLogger(__name__)

_USUAL_START, _HIGHEST_START = 1e-6, 1e-3
# A weight's byte has its rate in the seven low bits, and its last direction in the high one.
_LEVELS, _WAS_POSITIVE = 127, 128


class Automagic(Adaptive):
    """A weight's rate rises while its updates keep their sign, and falls when they turn. Its state is about a byte.

    Args:
        lr: Where every rate starts. No schedule changes them. A start above 1e-3 is replaced by 1e-6.
        min_lr: The lowest that a rate falls to.
        max_lr: The highest that it rises to.
        lr_bump: How far a rate moves in a step. Rates have 127 levels up to a tensor's highest, so bumps below a
            254th of that are lost.
        beta2: The decay of the second moment, which is factored.
        eps: Added to the gradient's squares.
        clip_threshold: The largest root mean square of a tensor's update, before the rates.
        weight_decay: Each weight shrinks by this times its own rate in a step.
    """

    def __init__(
        self,
        params: Iterable[Any],
        recipe: Recipe | None = None,
        lr: PositiveFloat = _USUAL_START,
        min_lr: PositiveFloat = 1e-7,
        max_lr: PositiveFloat = 1e-3,
        lr_bump: PositiveFloat = 1e-6,
        beta2: Share = 0.999,
        eps: PositiveFloat = 1e-30,
        clip_threshold: PositiveFloat = 1.0,
        weight_decay: NonNegativeFloat = 0.0,
    ) -> None:
        defaults = {"lr": lr, "min_lr": min_lr, "max_lr": max_lr, "lr_bump": lr_bump, "beta2": beta2, "eps": eps}
        super().__init__(params, defaults | {"clip_threshold": clip_threshold, "weight_decay": weight_decay})
        for group in self.param_groups:
            group["first_lr"] = group["lr"] if group["lr"] <= _HIGHEST_START else _USUAL_START
        if (highest := max(group["lr"] for group in self.param_groups)) > _HIGHEST_START:
            log.warning(f"Automagic finds its own rates. They start at {_USUAL_START:g}, as {highest:g} is too high.")
        if recipe and "lr_scheduler" not in recipe.turned_off:
            log.warning("Automagic finds its own rates, so lr_scheduler has no effect.")

    def change(self, parameter: Tensor, gradient: Tensor, group: Group) -> Tensor:
        whole, state, squares = Whole(parameter), self.state[parameter], gradient.square().add_(group["eps"])
        if parameter.ndim > 1:
            direction = gradient / self.factored_root(parameter, squares, group["beta2"])
        else:
            direction = gradient / take_in(self.per_weight(parameter, "variance"), squares, group["beta2"]).sqrt()
        direction /= (whole.mean(direction.square()).sqrt() / group["clip_threshold"]).clamp(min=1)
        codes, is_positive = self.per_weight(parameter, "rates", torch.uint8, _LEVELS), direction > 0
        rates = (codes & _LEVELS).float().mul_(state.get("level", group["first_lr"] / _LEVELS))
        rates = bumped(rates, is_positive == (codes >= _WAS_POSITIVE), group)
        self.note_rates(parameter, rates)
        state["level"] = whole.largest(rates) / _LEVELS
        codes.copy_((rates / state["level"]).round_().add_(is_positive, alpha=_WAS_POSITIVE))
        return direction.add_(local_part(parameter), alpha=group["weight_decay"]).mul_(rates).neg_()

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        if options["min_lr"] > options["max_lr"]:
            yield OptionError("min_lr", "is above max_lr. Lower it.")
