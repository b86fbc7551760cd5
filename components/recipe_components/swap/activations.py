"""Keeps the inputs of recomputed blocks in the store between the forward and the backward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from recipe_components.storage.tensor_files import StoredTensor
from recipe_components.swap.store import Store


@dataclass(eq=False)
class _Parked:
    stored: StoredTensor
    device: torch.device
    strides: tuple[int, ...]


class ActivationStore:
    """Needs a store of its own, because it starts again from the beginning whenever nothing is parked."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.parked: WeakSet[_Parked] = WeakSet()
        self.seen = WeakIdKeyDictionary()

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a recomputed block, of whose saved tensors only the inputs reach these hooks."""

        def parking(*args: Any, **kwargs: Any) -> Any:
            with torch.autograd.graph.saved_tensors_hooks(self._park, self._fetch):
                return forward(*args, **kwargs)

        return parking

    def _park(self, tensor: Tensor) -> Tensor | _Parked:
        # One that comes again is shared by the blocks, as a mask is, and would be written and read for each of them.
        if not _is_worth_parking(tensor) or tensor in self.seen:
            return tensor.detach()
        self.seen[tensor] = None
        if not self.parked:
            self.store.end = 0
        parked = _Parked(self.store.allocate(tensor.dtype, tuple(tensor.shape)), tensor.device, tensor.stride())
        parked.stored.write(tensor.contiguous())
        self.parked.add(parked)
        return parked

    def _fetch(self, saved: Tensor | _Parked) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        values = saved.stored.read()
        if values.stride() == saved.strides:
            return values.to(saved.device)
        # In another layout, the block's second run could take other kernels and give other bits.
        return torch.empty_strided(values.shape, saved.strides, dtype=values.dtype, device=saved.device).copy_(values)


def _is_worth_parking(tensor: Tensor) -> bool:
    """An expanded tensor is smaller in memory than it would be in the store."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.is_floating_point()
    return is_plain and tensor.numel() > 0 and (tensor.is_contiguous() or all(tensor.stride()))
