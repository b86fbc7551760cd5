"""Keeps the inputs of recomputed blocks in the store between the forward and the backward pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakSet, ref

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from recipe_components.storage.bus import Arrival
from recipe_components.storage.tensor_files import StoredTensor
from recipe_components.swap.store import Store


@dataclass(eq=False)
class _Parked:
    """An input in the store. The backward pass needs the `earlier` one next."""

    stored: StoredTensor
    strides: tuple[int, ...]
    earlier: "ref[_Parked] | None"
    arrival: Arrival | None = None


class ActivationStore:
    """Needs a store of its own, because it starts again from the beginning whenever nothing is parked."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.latest: ref[_Parked] | None = None
        self.parked: WeakSet[_Parked] = WeakSet()
        self.seen = WeakIdKeyDictionary()
        # Pinning takes far longer than copying, so host memory is used again by the next pass.
        self.buffers: list[StoredTensor] = []
        self.used = 0

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a recomputed block, of whose saved tensors only the inputs reach these hooks."""

        def parking(*args: Any, **kwargs: Any) -> Any:
            with torch.autograd.graph.saved_tensors_hooks(self._park, self._fetch):
                return forward(*args, **kwargs)

        return parking

    def _park(self, tensor: Tensor) -> Tensor | _Parked:
        # One that comes again is shared by the blocks, as a mask is, and would be written and read for each of them.
        if not _is_worth_parking(tensor) or tensor.device != self.store.bus.device or tensor in self.seen:
            return tensor.detach()
        self.seen[tensor] = None
        if not self.parked:
            self.store.end = self.used = 0
        parked = _Parked(self._room_for(tensor), tensor.stride(), self.latest)
        self.store.bus.put(tensor, parked.stored)
        self.parked.add(parked)
        self.latest = ref(parked)
        return parked

    def _room_for(self, tensor: Tensor) -> StoredTensor:
        if self.store.kind == "disk":
            return self.store.allocate(tensor.dtype, tuple(tensor.shape))
        index, self.used = self.used, self.used + 1
        if index == len(self.buffers) or self.buffers[index].nbytes < tensor.nbytes:
            self.buffers[index : index + 1] = [self.store.allocate(torch.uint8, (tensor.nbytes,))]
        return replace(self.buffers[index], dtype=tensor.dtype, shape=tuple(tensor.shape))

    def _fetch(self, saved: Tensor | _Parked) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        bus, following = self.store.bus, saved.earlier and saved.earlier()
        values, saved.arrival = (saved.arrival or bus.fetch(saved.stored))(), None
        if following and not following.arrival and bus.backend.is_asynchronous:
            following.arrival = bus.fetch(following.stored)
        if values.stride() == saved.strides:
            return values
        # In another layout, the block's second run could take other kernels and give other bits.
        return torch.empty_strided(values.shape, saved.strides, dtype=values.dtype, device=values.device).copy_(values)


def _is_worth_parking(tensor: Tensor) -> bool:
    """An expanded tensor is smaller in memory than it would be in the store."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.is_floating_point()
    return is_plain and tensor.numel() > 0 and (tensor.is_contiguous() or all(tensor.stride()))
