"""What Automagic and GenericOptim share: second moments that take little room, and a rate for each weight."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from recipe_components.optim.base import Group, UpdateRule
from recipe_components.optim.whole import Whole
from recipe_engine.config.traits import COMPENSATED
from recipe_engine.mesh import local_part

EFFECTIVE_LR = "optimizer/effective_lr"


class Adaptive(UpdateRule):
    provides = (COMPENSATED,)
    updates_each_parameter_alone = True

    def __init__(self, params: Iterable[Any], defaults: Group) -> None:
        super().__init__(params, defaults)
        # The sum of the rates and their number. A list, because swap steps a shallow copy of the optimizer.
        self.rates: list[Any] = [0.0, 0]

    @abstractmethod
    def change(self, parameter: Tensor, gradient: Tensor, group: Group) -> Tensor:
        """Return the change to this rank's part of the weight, from its part of the gradient in fp32."""

    def update(self) -> None:
        for parameter, group in self.members():
            if parameter.grad is not None:
                self.add_to(parameter, self.change(parameter, local_part(parameter.grad).to_dense().float(), group))

    def take_figures(self) -> dict[str, Any]:
        (total, count), self.rates[:] = self.rates, (0.0, 0)
        return {EFFECTIVE_LR: total / count} if count else {}

    def note_rates(self, parameter: Tensor, rates: Tensor) -> None:
        total, count = self.rates
        self.rates[:] = total + Whole(parameter).mean(rates) * parameter.numel(), count + parameter.numel()

    def running(self, parameter: Tensor, key: str, value: Tensor, decay: float) -> Tensor:
        """The average of a value that is whole on every rank, or with no decay its sum."""
        # Flat, so that a checkpoint never takes it for something to be sharded as the weight is.
        if key not in self.state[parameter]:
            self.state[parameter][key] = value.new_zeros(value.numel())
        return take_in(self.state[parameter][key].view_as(value), value, decay)

    def factored_root(self, parameter: Tensor, squares: Tensor, decay: float) -> Tensor:
        """The root of a second moment of which only the means of the rows and the columns are kept."""
        whole = Whole(parameter)
        rows, columns = (
            self.running(parameter, key, whole.sum(squares, [dimension]) / parameter.shape[dimension], decay)
            for key, dimension in (("rows", -1), ("columns", -2))
        )
        # The roots first, because the product of two tiny squares would be zero.
        relative = rows / rows.mean(-2, keepdim=True).clamp(min=torch.finfo(rows.dtype).tiny)
        return whole.own(relative.sqrt()) * whole.own(columns.sqrt())


def take_in(average: Tensor, value: Tensor, decay: float) -> Tensor:
    return average.add_(value) if decay == 1 else average.lerp_(value, 1 - decay)


def bumped(rates: Tensor, agrees: Tensor, group: Group) -> Tensor:
    """Up where a direction has held, and down where it has turned."""
    bumps = torch.where(agrees, group["lr_bump"], -group["lr_bump"] * group.get("lr_decrease_factor", 1))
    return rates.add_(bumps).clamp_(group["min_lr"], group["max_lr"])
