"""Keeps the inputs of recomputed blocks in the store between the forward and the backward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from recipe_components.models.tensor_files import StoredTensor
from recipe_components.swap.store import Store


@dataclass(eq=False)
class _Parked:
    stored: StoredTensor
    device: torch.device


class ActivationStore:
    """Needs a store of its own, because it starts again from the beginning whenever nothing is parked."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.parked: WeakSet[_Parked] = WeakSet()

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Of all that a recomputed block saves, only its inputs reach these hooks."""

        def parking(*args: Any, **kwargs: Any) -> Any:
            with torch.autograd.graph.saved_tensors_hooks(self._park, self._fetch):
                return forward(*args, **kwargs)

        return parking

    def _park(self, tensor: Tensor) -> Tensor | _Parked:
        if type(tensor) is not Tensor or not (tensor.is_floating_point() and tensor.is_contiguous() and tensor.numel()):
            return tensor.detach()
        if not self.parked:
            self.store.end = 0
        parked = _Parked(self.store.allocate(tensor.dtype, tuple(tensor.shape)), tensor.device)
        parked.stored.write(tensor)
        self.parked.add(parked)
        return parked

    def _fetch(self, saved: Tensor | _Parked) -> Tensor:
        return saved if isinstance(saved, Tensor) else saved.stored.read().to(saved.device)
