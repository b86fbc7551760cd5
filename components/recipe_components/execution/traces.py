"""Takes back what passes leave behind that are no part of training, such as those that measure or try something."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from recipe_components.models.rewind import Rewind
from recipe_engine import Objective
from recipe_engine.protocols import Stateful
from recipe_engine.rng import Generators

_LIBRARIES = ("recipe_components.", "torch.", "transformers.", "peft.", "diffusers.", "torchao.", "bitsandbytes.")
_OF_ANY_MODULE = frozenset(vars(nn.Module()))


class Traces:
    """Watches the model's buffers, and the counters, lists and generators of the user's own objective and modules."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        self.saved_buffers = Rewind(model)
        self.buffers = {buffer: buffer.clone() for buffer in model.buffers()}
        self.attributes = [
            _Attribute(owner, name)
            for owner in (objective, *model.modules())
            if not type(owner).__module__.startswith(_LIBRARIES)
            for name, value in getattr(owner, "__dict__", {}).items()
            if name not in _OF_ANY_MODULE and isinstance(value, _Attribute.KINDS)
        ]

    def first_change(self) -> str | None:
        if self.saved_buffers.has_moved():
            return "the model's buffers"
        return next((f"{type(own.owner).__name__}.{own.name}" for own in self.attributes if own.has_changed()), None)

    @torch.no_grad()
    def take_back(self) -> None:
        for buffer, value in self.buffers.items():
            buffer.copy_(value)
        self.saved_buffers.restore_buffers()
        for attribute in self.attributes:
            attribute.take_back()


class _Attribute:
    KINDS = (int, float, list, dict, set, Tensor, torch.Generator, random.Random)

    def __init__(self, owner: object, name: str) -> None:
        self.owner, self.name, self.value = owner, name, vars(owner)[name]
        self.contents = self._contents()

    def _contents(self) -> Any:
        if isinstance(value := self.value, torch.Generator):
            return value.get_state().tolist()
        if isinstance(value, random.Random):
            return value.getstate()
        return copy(value) if isinstance(value, list | dict | set) else None

    def has_changed(self) -> bool:
        try:
            return vars(self.owner).get(self.name) is not self.value or self._contents() != self.contents
        except (RuntimeError, ValueError):  # An array stands in the place of another, and cannot be compared.
            return True

    def take_back(self) -> None:
        if not self.has_changed():
            return
        value = vars(self.owner)[self.name] = self.value
        if isinstance(value, torch.Generator):
            value.set_state(torch.tensor(self.contents, dtype=torch.uint8))
        elif isinstance(value, random.Random):
            value.setstate(self.contents)
        elif isinstance(value, list):
            value[:] = self.contents
        elif isinstance(value, dict | set):
            value.clear()
            value.update(self.contents)


@contextmanager
def leaving_no_trace(model: nn.Module, objective: Objective, generators: Generators) -> Iterator[Traces]:
    traces = Traces(model, objective)
    state = deepcopy(objective.state_dict()) if isinstance(objective, Stateful) else None
    try:
        with generators.preserved():
            yield traces
    finally:
        traces.take_back()
        if isinstance(objective, Stateful):
            objective.load_state_dict(state)
