"""A schedule-free optimizer takes gradients at one set of weights, and its result is another."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from recipe_engine.config.spec import Recipe
from recipe_engine.errors import OptionError
from recipe_engine.protocols import Callback
from recipe_engine.recipe import BaseRecipe


class ScheduleFree(Callback):
    """Between steps, give the model the result, so that it is what is validated, saved and exported.

    It does nothing unless the optimizer has `train` and `eval`.
    """

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        self.optimizer = optimizer if _is_schedule_free(optimizer) else None
        self.trained = {name: item for name, item in model.named_parameters() if item.requires_grad}
        # The optimizer's own way back rounds, so a copy is kept. The gradients have just made room for it.
        self.kept: dict[str, Tensor] = {}

    @torch.no_grad()
    def before_step(self, run: BaseRecipe) -> None:
        if self.optimizer:
            self.optimizer.train()
            while self.kept:
                name, value = self.kept.popitem()
                self.trained[name].copy_(value)

    def after_step(self, run: BaseRecipe) -> None:
        if self.optimizer:
            self.kept = {name: parameter.detach().clone() for name, parameter in self.trained.items()}
            self.optimizer.eval()

    def state_dict(self) -> dict[str, Tensor]:
        return self.kept

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.kept = dict(state)

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        splitting = [axis for axis, size in recipe.axis_sizes.items() if size > 1 and axis != "dp_replicate_size"]
        if splitting and "optimizer" in recipe.specs and _is_schedule_free(recipe.specs["optimizer"].target):
            yield OptionError("", f"needs whole weights, and {splitting[0]} splits them. Use dp_replicate_size.")


def _is_schedule_free(optimizer: object) -> bool:
    return hasattr(optimizer, "train") and hasattr(optimizer, "eval")
