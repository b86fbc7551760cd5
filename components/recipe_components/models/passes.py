"""Several forward passes that are under way at once, and take turns at each block.

Each runs in a greenlet. Threads would each start their own pool of OpenMP threads, and autograd would number their
nodes apart, so that one backward pass could not take them block by block.
"""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar
from weakref import WeakKeyDictionary

import torch
from greenlet import getcurrent, greenlet

from recipe_engine.rng import Generators

T = TypeVar("T")

_per_pass: WeakKeyDictionary[object, Sequence[str]] = WeakKeyDictionary()


def keep_per_pass(owner: object, *names: str) -> None:
    """Give each pass its own values of these attributes. A pass must assign them, and not change them in place."""
    _per_pass[owner] = names


def wait_for_turn(block: int) -> None:
    """Let the other passes come as far as this block. A pass that runs alone goes straight on."""
    if isinstance(own := getcurrent(), _Pass):
        own.wait_at(block)


def is_interleaved() -> bool:
    return isinstance(getcurrent(), _Pass)


def way_back() -> Callable[[], None]:
    """Return a function that puts the current pass's state in place again, for its part of a backward pass."""
    own = getcurrent()
    return partial(own.passes.switch_to, own.number) if isinstance(own, _Pass) else lambda: None


class _State(NamedTuple):
    attributes: list[Any]
    generators: dict[str, Any] | None


class Passes:
    """Holds the state of each pass, for the length of a `with` block.

    Args:
        streams: For each pass, the state of the generators that it draws from. With None, it shares the run's.

    Attributes:
        was_held: A pass could not wait at a block, because it was inside a context that holds for the whole thread.
    """

    def __init__(self, generators: Generators, streams: Sequence[dict[str, Any] | None]) -> None:
        self.generators, self.has_streams = generators, any(streams)
        kept = _per_pass.items() if len(streams) > 1 else ()
        self.attributes = [(owner, name) for owner, names in kept for name in names]
        outside = self._state()
        self.states = [*(outside._replace(generators=stream) for stream in streams), outside]
        self.current = self.outside = len(streams)
        self.was_held = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.switch_to(self.outside)
        # Autograd's hooks hold this object, and the collector could not see a cycle through them.
        self.states = [state._replace(attributes=[]) for state in self.states]

    @property
    def streams(self) -> list[dict[str, Any] | None]:
        """The generators' states as the passes have left them."""
        return [state.generators for state in self.states[:-1]]

    def switch_to(self, number: int) -> None:
        if number != self.current:
            self.states[self.current], self.current = self._state(), number
            attributes, stream = self.states[number]
            for (owner, name), value in zip(self.attributes, attributes, strict=True):
                setattr(owner, name, value)
            if stream:
                self.generators.load_state_dict(stream)

    def _state(self) -> _State:
        attributes = [getattr(owner, name) for owner, name in self.attributes]
        return _State(attributes, self.generators.state_dict() if self.has_streams else None)

    def run(self, works: Sequence[Callable[[], T]]) -> list[T]:
        """Do each pass's work, with all passes through a block before any goes on to the next.

        The last goes first. Autograd takes the newest node first, so its gradients then come in the passes' order.
        """
        if len(works) == 1:
            self.switch_to(0)
            return [works[0]()]
        passes = [_Pass(self, number, work) for number, work in enumerate(works)]
        try:
            while waiting := [own for own in reversed(passes) if not own.dead]:
                block = min(own.block for own in waiting)
                for own in [own for own in waiting if own.block == block]:
                    self.switch_to(own.number)
                    own.switch()
        finally:
            for own in filter(None, passes):  # After an error, the others leave their contexts and free their tensors.
                self.switch_to(own.number)
                own.throw()
        return [own.result for own in passes]


class _Pass(greenlet):
    def __init__(self, passes: Passes, number: int, work: Callable[[], Any]) -> None:
        super().__init__()
        self.passes, self.number, self.work, self.block = passes, number, work, -1
        self.gr_context = copy_context()
        self.settings, self.is_grad_enabled = _thread_settings(passes.generators.device), torch.is_grad_enabled()

    def run(self) -> None:
        self.result = self.work()

    def wait_at(self, block: int) -> None:
        if _thread_settings(self.passes.generators.device) != self.settings:
            self.passes.was_held = True
            return
        self.block = block
        assert self.parent
        with torch.set_grad_enabled(self.is_grad_enabled):  # A model may run a frozen tower without gradients.
            self.parent.switch()


def _thread_settings(device: torch.device) -> tuple[object, ...]:
    """Return what torch keeps for each thread, and so would apply to the other passes too."""
    return (
        torch.is_autocast_enabled(device.type),
        torch.get_autocast_dtype(device.type),
        torch.is_inference_mode_enabled(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
    )
