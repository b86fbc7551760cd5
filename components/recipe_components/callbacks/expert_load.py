"""How evenly a mixture's experts are used."""

import logging

import torch
from pydantic import NonNegativeFloat
from torch import nn

from recipe_components.models.routers import LOAD, bias_of, find_routers
from recipe_engine import BaseRecipe, Callback, Mesh

log = logging.getLogger(__name__)

_USUAL_RATE = 1e-3


class ExpertLoad(Callback):
    """Log each step's load, and move the routers' biases against it if they have any. Without experts it does nothing.

    Args:
        bias_update_rate: How far the bias of an expert with less than the mean load rises in a step, and that of one
            with more falls. Frozen routers keep theirs, because an adapter's file has no place for them.
    """

    def __init__(
        self, model: nn.Module, bias_update_rate: NonNegativeFloat = _USUAL_RATE, mesh: Mesh | None = None
    ) -> None:
        self.rate = bias_update_rate
        routers = find_routers(model).items()
        self.trained = {
            name: router for name, router in routers if all(item.requires_grad for item in router.parameters())
        }
        if bias_update_rate not in (0, _USUAL_RATE):
            has_none = all(bias_of(router) is None for router in self.trained.values())
            if mesh.ranks.all(has_none) if mesh else has_none:  # A pipeline's stage has only its own routers.
                log.warning("bias_update_rate has no effect, since no trained router has a bias. Remove it.")

    def after_backward(self, run: BaseRecipe) -> None:
        """Move the biases before the non-finite check, so that skipping the step takes this back too."""
        sums = run.metrics.sums
        loads = {key.removeprefix(LOAD): sums.pop(key) for key in list(sums) if key.startswith(LOAD)}
        if not loads:
            return
        relative = torch.cat([load * len(load) / load.sum() for load in loads.values()])
        run.metrics.record(
            {
                "moe/max_load": relative.max(),
                "moe/min_load": relative.min(),
                "moe/load_deviation": relative.std(correction=0),
                "moe/idle_experts": (relative == 0).sum(),
            }
        )
        for name in loads.keys() & self.trained.keys():
            if (bias := bias_of(self.trained[name])) is not None:
                # In integers, which are exact for any count. A Mac has no float64.
                bias += self.rate * (loads[name].sum() - len(loads[name]) * loads[name]).sign().to(bias)
