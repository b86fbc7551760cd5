"""A device whose copies run late, and which finds every pair of accesses that nothing has put in order."""

import ctypes
import random
import threading
from collections import deque
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ACTORS = ("main", "reader", "compute", "copy")


class Access(NamedTuple):
    start: int
    stop: int
    writes: bool
    actor: str
    time: int


def _same_memory(tensor):
    """It does not keep the tensor's memory from being freed, as a real copy does not."""
    with torch._C._DisableTorchDispatch():
        memory = (ctypes.c_uint8 * tensor.nbytes).from_address(tensor.data_ptr())
        return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


class SimulatedDevice(TorchDispatchMode):
    """The swap backend. Two host threads and two streams each have a vector clock, and an event is a copy of one.

    Copies wait in a queue until something waits for them or chance runs them. Arithmetic cannot be put off, so for it
    the clocks alone tell whether a real device could have run it too late.
    """

    is_threadsafe = is_asynchronous = True
    is_host = False

    def __init__(self, seed):
        super().__init__()
        self.chance = random.Random(seed)
        self.lock = threading.RLock()
        self.clocks = {actor: dict.fromkeys(ACTORS, 0) for actor in ACTORS}
        self.queue = deque()
        self.buffers = {}
        self.accesses = {}
        self.races = set()
        self.in_use = []

    def staging_buffer(self, nbytes):
        buffer = torch.empty(nbytes, dtype=torch.uint8)
        self._watch(buffer)
        return buffer

    def mapped(self, staged):
        return staged

    def enter_thread(self):
        pass

    def copy(self, source, destination):
        with self.lock:
            for tensor in (source, destination):
                self._meet(tensor)
            self._advance("copy")
            self._access("copy", source.data_ptr(), source.nbytes, writes=False)
            self._access("copy", destination.data_ptr(), destination.nbytes, writes=True)
            self.queue.append((self.clocks["copy"]["copy"], *map(_same_memory, (source, destination))))
            if self.chance.random() < 0.3:
                self._run_copies(self.chance.choice(self.queue)[0])

    def record(self, stream):
        with self.lock:
            return dict(self.clocks[stream])

    def wait(self, stream, event):
        with self.lock:
            self._join(stream, event)
            if stream == "compute":
                self._run_copies(event["copy"])

    def timed_wait(self, event):
        self.wait("compute", event)
        return lambda: 0.0

    def host_wait(self, event):
        with self.lock:
            self._join(self._thread(), event)
            self._run_copies(event["copy"])

    def annotated(self, label):
        return nullcontext()

    def host_uses(self, view, writes=True):
        with self.lock:
            self._advance(self._thread())
            self._access(self._thread(), np.frombuffer(view, np.uint8).ctypes.data, len(view), writes)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and func is not torch.ops.aten.empty_like.default:
            with self.lock:
                self._advance("compute")
                self._reuse_freed()
                changed = args[0] if func._schema.is_mutable else None
                for leaf in tree_leaves((args, kwargs)):
                    tensor = getattr(leaf, "narrow_value", leaf)
                    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
                        self._access("compute", tensor.data_ptr(), tensor.nbytes, writes=leaf is changed)
        return func(*args, **kwargs or {})

    def _meet(self, tensor):
        """A device tensor's memory belongs to the arithmetic until its first copy."""
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self.buffers:
            self._watch(tensor)
            self.in_use.append(storage)
            if self._thread() == "main":  # The reader cannot tell how far the arithmetic was when it got its job.
                self._access("compute", storage.data_ptr(), storage.nbytes(), writes=True)

    def _reuse_freed(self):
        """What only we still hold, a real device would hand to the next operation."""
        for storage in [own for own in self.in_use if torch._C._storage_Use_Count(own._cdata) == 1]:
            self.in_use.remove(storage)
            self._access("compute", storage.data_ptr(), storage.nbytes(), writes=True)

    def _run_copies(self, until):
        while self.queue and self.queue[0][0] <= until:
            _, source, destination = self.queue.popleft()
            with torch._C._DisableTorchDispatch():
                destination.copy_(source)

    def _thread(self):
        return "main" if threading.current_thread() is threading.main_thread() else "reader"

    def _join(self, actor, clock):
        self.clocks[actor] = {name: max(time, clock[name]) for name, time in self.clocks[actor].items()}

    def _advance(self, actor):
        """Work that a thread queues comes after all that the thread has done or waited for."""
        self._join(actor, self.clocks[self._thread()])
        self.clocks[actor][actor] += 1

    def _watch(self, tensor):
        storage = tensor.untyped_storage()  # Kept, so that its address is never used again.
        self.buffers[storage.data_ptr()] = storage

    def _access(self, actor, start, nbytes, writes):
        owner = next((at for at, storage in self.buffers.items() if at <= start < at + storage.nbytes()), None)
        if owner is None:
            return
        clock, earlier = self.clocks[actor], self.accesses.setdefault(owner, {})
        for other in earlier.values():
            overlaps = start < other.stop and other.start < start + nbytes
            is_same_host = {actor, other.actor} <= {"main", "reader"}
            if overlaps and (writes or other.writes) and other.time > clock[other.actor] and not is_same_host:
                self.races.add((other.actor, actor))
        earlier[start, nbytes, writes, actor] = Access(start, start + nbytes, writes, actor, clock[actor])
