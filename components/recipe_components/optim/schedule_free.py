"""A schedule-free optimizer takes gradients at one set of weights, and its result is another."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from recipe_engine import BaseRecipe, Callback, OptionError, Recipe


@runtime_checkable
class SwitchesWeights(Protocol):
    """A schedule-free optimizer, whose methods put the weights to train, or the result, into the model."""

    def train(self) -> None: ...

    def eval(self) -> None: ...


class ScheduleFree(Callback):
    """Between steps, give the model the result, so that it is what is validated, saved and exported.

    It does nothing unless the optimizer has `train` and `eval`.
    """

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        self.optimizer = optimizer if isinstance(optimizer, SwitchesWeights) else None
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
        kind = recipe.specs["optimizer"].kind if "optimizer" in recipe.specs else None
        if (axis := recipe.splitting_axis) and isinstance(kind, SwitchesWeights):
            yield OptionError("", f"needs whole weights, and {axis} splits them. Use dp_replicate_size.")
