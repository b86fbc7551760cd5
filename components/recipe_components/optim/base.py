"""What our own update rules share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor
from torch.utils._pytree import tree_map_only

from recipe_engine.mesh import local_part

Share = Annotated[float, Field(ge=0, lt=1)]
Group = dict[str, Any]


class UpdateRule(torch.optim.Optimizer, ABC):
    """An optimizer whose state has types of its own, and may be sharded as the weights are."""

    @abstractmethod
    def update(self) -> None:
        """The step itself."""

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            self.update()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch's own would give all state the parameter's type."""
        super().load_state_dict(state_dict | {"state": {}})
        parameters = parameters_of(self)
        for index, state in state_dict["state"].items():
            on_device = partial(Tensor.to, device=parameters[index].device, copy=True)
            self.state[parameters[index]] = tree_map_only(Tensor, on_device, state)

    def members(self) -> Iterator[tuple[Tensor, Group]]:
        return ((parameter, group) for group in self.param_groups for parameter in group["params"])

    def per_weight(self, parameter: Tensor, key: str, dtype: torch.dtype = torch.float32, first: float = 0) -> Tensor:
        """Return this rank's part of a state of the parameter's shape."""
        if key not in self.state[parameter]:
            self.state[parameter][key] = torch.full_like(parameter, first, dtype=dtype)
        return local_part(self.state[parameter][key])

    def add_to(self, parameter: Tensor, change: Tensor) -> None:
        """Add a change to a weight. In bf16, what is rounded away is kept for the next one (Kahan summation)."""
        weight = local_part(parameter)
        if weight.dtype is torch.bfloat16:
            lost = self.per_weight(parameter, "compensation", weight.dtype)
            round_into(weight, lost, change.add(lost).add_(weight))
        else:
            weight.add_(change)


def round_into(weight: Tensor, lost: Tensor, exact: Tensor) -> None:
    weight.copy_(exact)
    lost.copy_(exact - weight)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """List an optimizer's parameters in the order in which its state_dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
