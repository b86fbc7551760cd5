"""Keeps the inputs of recomputed blocks in the store between the forward and the backward pass."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet, ref

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from recipe_components.storage.bus import Arrival
from recipe_components.swap.store import Store


@dataclass(eq=False)
class _Parked:
    """An input in the store, with its layout as a tensor on meta. The backward pass needs the `earlier` one next."""

    fetch: Callable[[], Arrival]
    like: Tensor
    earlier: "ref[_Parked] | None"
    arrival: Arrival | None = None


class ActivationStore:
    """Needs a store of its own, because it starts again from the beginning whenever nothing is parked."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.latest: ref[_Parked] | None = None
        self.parked: WeakSet[_Parked] = WeakSet()
        self.seen = WeakIdKeyDictionary()
        # Pinning is slow, and unpinning waits for the device. So a longer micro-batch only adds what it lacks.
        self.buffers: list[Tensor] = []
        self.unused: deque[Tensor] = deque()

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
            self.store.end, self.unused = 0, deque(self.buffers)
        like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        parked = _Parked(self._put(tensor), like, self.latest)
        self.parked.add(parked)
        self.latest = ref(parked)
        return parked

    def _put(self, tensor: Tensor) -> Callable[[], Arrival]:
        bus = self.store.bus
        if self.store.kind == "disk":
            bus.put(tensor, stored := self.store.allocate(tensor.dtype, tuple(tensor.shape)))
            return partial(bus.fetch, stored)
        parts, lacking = [], tensor.nbytes
        while lacking:
            if not self.unused:
                self.buffers.append(bus.backend.staging_buffer(lacking))
                self.unused.append(self.buffers[-1])
            parts.append((buffer := self.unused.popleft())[:lacking])
            self.unused.extendleft([buffer[lacking:]] * (len(buffer) > lacking))
            lacking -= len(parts[-1])
        bus.put_in_parts(tensor, parts)
        return partial(bus.fetch_parts, parts)

    def _fetch(self, saved: Tensor | _Parked) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        like, following = saved.like, saved.earlier and saved.earlier()
        values, saved.arrival = (saved.arrival or saved.fetch())().view(like.dtype).view(like.shape), None
        if following and not following.arrival and self.store.bus.backend.is_asynchronous:
            following.arrival = following.fetch()
        if values.stride() == like.stride():
            return values
        # In another layout, the block's second run could take other kernels and give other bits.
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=values.device).copy_(values)


def _is_worth_parking(tensor: Tensor) -> bool:
    """An expanded tensor is smaller in memory than it would be in the store."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.is_floating_point()
    return is_plain and tensor.numel() > 0 and (tensor.is_contiguous() or all(tensor.stride()))
