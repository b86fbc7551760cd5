"""Calls each hook on every callback, in order."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from recipe_engine.protocols import Callback

if TYPE_CHECKING:
    from recipe_engine.recipe import BaseRecipe


class Callbacks:
    def __init__(self, run: BaseRecipe) -> None:
        self.run = run
        self.members: list[Callback] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        """Start all, and close all that started, even if training or another's closing fails."""
        started = []
        try:
            for callback in self.members:
                callback.on_start(self.run)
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
        for callback in self.members:
            callback.after_backward(self.run)

    def after_step(self) -> None:
        for callback in self.members:
            callback.after_step(self.run)

    def after_validation(self) -> None:
        for callback in self.members:
            callback.after_validation(self.run)

    def before_save(self) -> None:
        for callback in self.members:
            callback.before_save(self.run)
