"""Calls each hook on every callback, in order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from recipe_engine.protocols import Callback

if TYPE_CHECKING:
    from recipe_engine.recipe import BaseRecipe

# The slots, in the order in which their `after_backward` is called.
GRADIENT_ORDER = (
    "distributed",  # Sums the gradients over the ranks, so that all that follow see those of the whole step.
    "any other slot",  # May change them before they are measured.
    "clip_grad_norm",  # Takes their norm, which shows whether they are finite, and then clips them.
    "callbacks",  # See them as the optimizer will.
    "non_finite",  # Drops a step whose norm or loss is not finite, with whatever the others did to the model's buffers.
    "loggers",
)


class Callbacks:
    def __init__(self, run: BaseRecipe) -> None:
        self.run = run
        self.members: list[Callback] = []
        self.paths: dict[int, str] = {}

    def add(self, by_path: Mapping[str, Callback]) -> None:
        self.members += by_path.values()
        self.paths |= {id(callback): path for path, callback in by_path.items()}

    def path_of(self, callback: Callback) -> str:
        """Return a callback's place in the recipe."""
        return self.paths.get(id(callback), f"callbacks.{type(callback).__name__}")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Start all, and close all that started, even if training or another's closing fails."""
        started = []
        try:
            for callback in self.members:
                self._start(callback)
                started.append(callback)
            yield
        except BaseException as error:
            self.run.error = error
        for callback in started:
            try:
                callback.on_close(self.run)
            except BaseException as error:
                if self.run.error is None:
                    self.run.error = error
                else:
                    self.run.error.add_note(f"Closing {type(callback).__name__} failed too: {error!r}")
        if self.run.error is not None:
            raise self.run.error

    def _start(self, callback: Callback) -> None:
        spec = self.run.recipe.specs.get(self.path_of(callback))
        with spec.blamed() if spec else nullcontext():
            callback.on_start(self.run)

    @contextmanager
    def around_microbatch(self, is_last: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for callback in self.members:
                stack.enter_context(callback.around_microbatch(self.run, is_last))
            yield

    def before_step(self) -> None:
        for callback in self.members:
            callback.before_step(self.run)

    def after_backward(self) -> None:
        for callback in sorted(self.members, key=self._turn_with_gradients):
            callback.after_backward(self.run)

    def _turn_with_gradients(self, callback: Callback) -> int:
        slot = self.path_of(callback).partition(".")[0]
        return GRADIENT_ORDER.index(slot if slot in GRADIENT_ORDER else "any other slot")

    def after_step(self) -> None:
        for callback in self.members:
            callback.after_step(self.run)

    def measure_validation(self, split: str) -> dict[str, Any]:
        measured = (callback.measure_validation(self.run, split) for callback in self.members)
        return {name: value for metrics in measured for name, value in metrics.items()}

    def after_validation(self) -> None:
        for callback in self.members:
            callback.after_validation(self.run)

    def before_save(self) -> None:
        for callback in self.members:
            callback.before_save(self.run)
