"""Trains swapped weights: their gradients and optimizer state stay in the store, and each is updated on its own."""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Container, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from recipe_components.models.placement import home_of
from recipe_components.storage.tensor_files import PIECE_ELEMENTS, StoredTensor
from recipe_components.swap.placeholders import Scratch, Source, Streamed
from recipe_components.swap.store import Store
from recipe_engine.declarations import Declarations


class OptimizerInfo(Declarations):
    """What an optimizer's class may declare.

    Attributes:
        updates_each_parameter_alone: It needs no other parameter to update one. By default, only torch's own do not.
    """

    updates_each_parameter_alone: bool | None = None


def updates_each_alone(optimizer_class: Any) -> bool:
    """Some optimizers take a step size from all parameters together, and would be wrong in silence."""
    if (declared := OptimizerInfo(optimizer_class).updates_each_parameter_alone) is not None:
        return declared
    is_torchs = optimizer_class.__module__.startswith("torch.optim")
    return is_torchs and optimizer_class not in (torch.optim.LBFGS, torch.optim.SparseAdam)


class StoredUpdates:
    """The gradient of a swapped weight is a `Streamed` tensor, so accumulation and clipping need not know of it."""

    def __init__(self, parameters: Sequence[nn.Parameter], optimizer: Any, store: Store, scratch: Scratch) -> None:
        self.optimizer = optimizer
        self.store = store
        self.scratch = scratch
        self.homes = {parameter: store.allocate(parameter.dtype, tuple(parameter.shape)) for parameter in parameters}
        # The collector cannot see a cycle through such a hook, which would keep the whole store for good.
        weakly = weakref.proxy(self)
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(lambda own: weakly._store_gradient(own))
            state = optimizer.state.get(parameter, {})  # Adagrad makes its state at once.
            for key, value in state.items():
                if isinstance(value, Tensor) and value.shape == parameter.shape:
                    state[key] = store.allocate(value.dtype, tuple(value.shape))
                    state[key].write(value)

    def _store_gradient(self, parameter: Any) -> None:
        if not isinstance(parameter.grad, Streamed):
            source = Source(self.homes[parameter], self.store.bus, self.scratch)
            source.write(parameter.grad if parameter.grad.layout is torch.strided else parameter.grad.to_dense())
            parameter.grad = Streamed(source, parameter.dtype)

    def step(self) -> None:
        """Update the swapped weights and take their gradients away, so that the optimizer's step skips them."""
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if parameter in self.homes and parameter.grad is not None:
                    self._store_gradient(parameter)  # A callback may have put in another.
                    self._update(parameter, group)
                    parameter.grad = None

    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        def parts(stored: Any) -> list[StoredTensor]:
            return stored.pieces() if _works_in_pieces(self.optimizer, group) else [stored]

        before = self.optimizer.state[parameter]
        # After a resume, the state is still in the checkpoint's file, which must not be written.
        after = {key: item for key, item in before.items() if isinstance(item, StoredTensor) and self.store.owns(item)}
        gradient, bus, homes = parameter.grad.source, self.store.bus, parts(home_of(parameter))
        stored = {key: parts(item) for key, item in before.items() if isinstance(item, StoredTensor)}
        weights, gradients = bus.in_turn(homes), gradient.in_turn(parts(gradient.stored))
        states = {key: bus.in_turn(own) for key, own in stored.items()}
        for index, home in enumerate(homes):
            weight = nn.Parameter(next(weights))
            weight.grad = next(gradients)
            state = {key: next(states[key]) if key in states else deepcopy(item) for key, item in before.items()}
            for key, item in step_alone(self.optimizer, group, weight, state).items():
                if isinstance(item, Tensor) and item.shape == weight.shape:
                    after[key] = after.get(key) or self.store.allocate(item.dtype, tuple(parameter.shape))
                    bus.put(item, parts(after[key])[index])
                else:
                    after[key] = item
            bus.put(weight, home)
        self.optimizer.state[parameter] = after


def update_bytes(optimizer: Any, swapped: Container[Tensor]) -> int:
    """Return the bytes for updating a swapped weight: itself, its gradient, its state, and two temporary copies."""
    sizes = [
        min(parameter.nbytes, 4 * PIECE_ELEMENTS) if _works_in_pieces(optimizer, group) else parameter.nbytes
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter in swapped
    ]
    return round(max(sizes, default=0) * (4 + state_per_weight(optimizer)))


def _works_in_pieces(optimizer: Any, group: dict[str, Any]) -> bool:
    """Tell whether the optimizer's kernel rounds each element the same way wherever it lies in its tensor."""
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and bool(group.get("fused"))


def step_alone(optimizer: Any, group: dict[str, Any], weight: nn.Parameter, state: dict[str, Any]) -> dict[str, Any]:
    """Update one weight as the optimizer would, with none of the hooks of its own step. Returns the new state."""
    twin = object.__new__(type(optimizer))
    vars(twin).update({name: item for name, item in vars(optimizer).items() if name != "step"})
    twin._optimizer_step_pre_hooks, twin._optimizer_step_post_hooks = OrderedDict(), OrderedDict()
    twin.param_groups, twin.state = [group | {"params": [weight]}], defaultdict(dict, {weight: state})
    twin.step()
    return twin.state[weight]


def state_per_weight(optimizer: Any) -> float:
    """The bytes of state for each byte of weight, found by trying. Of an optimizer that is not known, Adam's."""
    if not updates_each_alone(type(optimizer)):
        return 2.0
    if isinstance(optimizer, torch.optim.Adagrad):  # It makes its state when it is built, not at its first step.
        return 1.0
    group = optimizer.param_groups[0]
    weight = nn.Parameter(torch.ones(64, 64, device=group["params"][0].device))
    weight.grad = torch.ones_like(weight)
    state = step_alone(optimizer, group, weight, {})
    return sum(item.nbytes for item in state.values() if isinstance(item, Tensor) and item.ndim) / weight.nbytes
