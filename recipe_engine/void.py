"""How a component declares the options that another setting leaves without effect."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from recipe_engine.errors import NoEffect

if TYPE_CHECKING:
    from recipe_engine.config.spec import Recipe


class Void:
    """A rule for a component's `void_options`. Each of its options that differs from its default gets a warning.

    Args:
        when: Tells from the component's options and the recipe whether they have no effect.
        reason: What follows "has no effect", with the remedy.
        without: In place of those two, the option that they need.
    """

    def __init__(
        self,
        *options: str,
        when: Callable[[Mapping[str, Any], Recipe], object] | None = None,
        reason: str = "",
        without: str = "",
    ) -> None:
        if bool(without) == bool(when and reason):
            raise TypeError("Void takes either `without`, or `when` and `reason`.")
        self.options = options
        self.when = when or (lambda options, recipe: not options[without])
        self.reason = reason or f"without {without}. Set that too, or remove this."

    def warnings(self, options: Mapping[str, Any], defaults: Mapping[str, Any], recipe: Recipe) -> Iterator[NoEffect]:
        changed = [name for name in self.options if name in defaults and options[name] != defaults[name]]
        with suppress(KeyError):  # A subclass may lack the option that decides.
            if changed and self.when(options, recipe):
                yield from (NoEffect(name, f"has no effect {self.reason}") for name in changed)
