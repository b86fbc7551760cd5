"""Saves memory around any optimizer, by giving each parameter one of its own and updating them one at a time."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from recipe_components.optim.base import UpdateRule, round_into
from recipe_components.optim.wrapping import OptimizerMaker, as_groups, problems_with_wrapped
from recipe_components.storage.backends import backend_for
from recipe_components.storage.bus import Arrival, Bus
from recipe_engine import OptionError, Recipe
from recipe_engine.config.spec import Spec
from recipe_engine.config.traits import COMPENSATED, SPLIT_MODEL


class PerParameter(UpdateRule):
    """An optimizer that takes a step size from all parameters together, as Prodigy does, then takes one for each.

    Args:
        inner: The optimizer, as a `_partial_` node.
    """

    conflicts: ClassVar = {SPLIT_MODEL: "it updates whole weights. Use dp_replicate_size."}

    def __init__(self, params: Iterable[Any], inner: OptimizerMaker) -> None:
        made = {item: self._make(inner, item, group) for group in as_groups(params) for item in group["params"]}
        # Hidden matrices first, where the optimizer tells them apart, because the first group's rate is logged.
        self.optimizers = dict(
            sorted(made.items(), key=lambda pair: not pair[1].param_groups[0].get("is_hidden", True))
        )
        super().__init__(self._groups(), next(iter(made.values())).defaults)

    @staticmethod
    def provides(options: Mapping[str, Any]) -> tuple[str, ...]:
        inner = options.get("inner")
        return (COMPENSATED,) if isinstance(inner, Spec) and COMPENSATED in inner.traits else ()

    def _make(self, inner: OptimizerMaker, parameter: Tensor, group: dict[str, Any]) -> Optimizer:
        return inner([group | {"params": [parameter]}])

    def in_use(self, parameter: Tensor) -> AbstractContextManager[Any]:
        """A context around the parameter's update, and around the loading of its state."""
        return nullcontext()

    def update(self) -> None:
        due = [parameter for parameter in self.optimizers if parameter.grad is not None]
        for index, parameter in enumerate(due):
            for coming in due[index : index + 2]:
                self.expect(coming)
            self.update_one(parameter)

    def expect(self, parameter: Tensor) -> None:
        """Prepare for the parameter's update, which comes soon. It may be called more than once for one update."""
        if isinstance(inner := self.optimizers[parameter], PerParameter):
            inner.expect(parameter)

    def update_one(self, parameter: Tensor) -> None:
        with self.in_use(parameter):
            self.optimizers[parameter].step()

    def _groups(self) -> list[dict[str, Any]]:
        return [optimizer.param_groups[0] for optimizer in self.optimizers.values()]

    def state_dict(self) -> dict[str, Any]:
        states, groups = {}, []
        for index, (parameter, optimizer) in enumerate(self.optimizers.items()):
            states[index] = {"inner": optimizer.state_dict(), "own": self.state.get(parameter, {})}
            groups.append(states[index]["inner"].pop("param_groups")[0] | {"params": [index]})
        return {"state": states, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for index, (parameter, optimizer) in enumerate(self.optimizers.items()):
            saved, group = state_dict["state"][index], state_dict["param_groups"][index]
            with self.in_use(parameter):
                optimizer.load_state_dict(saved["inner"] | {"param_groups": [group | {"params": [0]}]})
            self.state[parameter] = {key: item.to(parameter.device, copy=True) for key, item in saved["own"].items()}
        self.param_groups = self._groups()

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        return problems_with_wrapped(options, "inner")


class KahanSummation(PerParameter):
    """Under `precision: bf16`, keep trained weights and their gradients in bf16, beside what they have rounded away.

    The inner optimizer sees their sum in fp32, so its weight decay is not lost either.

    Args:
        inner: The optimizer, as a `_partial_` node.
    """

    @staticmethod
    def provides(options: Mapping[str, Any]) -> tuple[str, ...]:
        return (COMPENSATED,)

    def _make(self, inner: OptimizerMaker, parameter: Tensor, group: dict[str, Any]) -> Optimizer:
        """Make the inner optimizer on an fp32 weight, since some make their state at once, in the weight's type."""
        weight, parameter.data = parameter.data, parameter.data.float()
        try:
            return super()._make(inner, parameter, group)
        finally:
            parameter.data = weight

    @contextmanager
    def in_use(self, parameter: Tensor) -> Iterator[None]:
        if parameter.dtype is not torch.bfloat16:
            yield
            return
        weight, gradient, lost = (
            parameter.data,
            parameter.grad,
            self.per_weight(parameter, "compensation", torch.bfloat16),
        )
        _become(parameter, weight.float().add_(lost), None if gradient is None else gradient.float())
        try:
            yield
            if gradient is not None:
                round_into(weight, lost, parameter.data)
        finally:
            _become(parameter, weight, gradient)


class StateOnHost(PerParameter):
    """Keep the optimizer's state in the host's memory. A parameter's comes to the device just before its update.

    Args:
        inner: The optimizer, as a `_partial_` node.
    """

    def __init__(self, params: Iterable[Any], inner: OptimizerMaker) -> None:
        super().__init__(params, inner)
        self.homes: dict[Tensor, list[Tensor]] = {}
        self.arrivals: dict[Tensor, Arrival] = {}

    def expect(self, parameter: Tensor) -> None:
        def sent_for(tensor: Tensor) -> Tensor:
            if tensor.ndim and tensor.device != parameter.device and tensor not in self.arrivals:
                self.arrivals[tensor] = _bus_to(parameter.device).fetch(tensor)
            return tensor

        _move_state(self.optimizers[parameter], parameter, sent_for)

    @contextmanager
    def in_use(self, parameter: Tensor) -> Iterator[None]:
        bus, spare, homes = _bus_to(parameter.device), self.homes.get(parameter, []), []

        def fetched(tensor: Tensor) -> Tensor:
            return self.arrivals.pop(tensor)() if tensor in self.arrivals else tensor

        def put_away(tensor: Tensor) -> Tensor:
            """A count stays where its optimizer wants it."""
            if tensor.is_cpu or not tensor.ndim:
                return tensor
            alike = (at for at, own in enumerate(spare) if (own.shape, own.dtype) == (tensor.shape, tensor.dtype))
            homes.append(bus.empty_like(tensor) if (at := next(alike, None)) is None else spare.pop(at))
            bus.put(tensor, homes[-1])
            return homes[-1]

        self.expect(parameter)
        _move_state(self.optimizers[parameter], parameter, fetched)
        yield
        _move_state(self.optimizers[parameter], parameter, put_away)
        self.homes[parameter] = homes

    def state_dict(self) -> dict[str, Any]:
        for device in {parameter.device for parameter in self.optimizers}:
            _bus_to(device).settle()
        return super().state_dict()


@cache
def _bus_to(device: torch.device) -> Bus:
    """One serves all, since a bus holds its last tensors on the device, and each parameter may have an optimizer."""
    return Bus(backend_for(device), device)


def _move_state(optimizer: Optimizer, parameter: Tensor, move: Any) -> None:
    if parameter in optimizer.state:
        optimizer.state[parameter] = tree_map_only(Tensor, move, optimizer.state[parameter])
    if isinstance(optimizer, PerParameter):
        _move_state(optimizer.optimizers[parameter], parameter, move)


def _become(parameter: Tensor, value: Tensor, gradient: Tensor | None) -> None:
    parameter.grad = None
    parameter.data = value
    parameter.grad = gradient
