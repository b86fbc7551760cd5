"""Tells a command's own arguments from recipe overrides, which argparse cannot know in advance."""

from __future__ import annotations

import argparse
import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from recipe_engine.cli.messages import adopt_library_loggers
from recipe_engine.errors import RecipeError

if TYPE_CHECKING:
    from recipe_engine.config.spec import Recipe

_FORMS = "An override is --a.b value, --a.b=value or a.b=value"


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str) -> None:
        self.flags: list[str] = []
        self.takes_overrides = False
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, allow_abbrev=False, formatter_class=formatter)

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        self.flags += names
        return super().add_argument(*names, **settings)

    def add_recipe(self) -> None:
        self.takes_overrides = True
        self.usage = "%(prog)s RECIPE [OVERRIDE ...] [options]"
        self.epilog = f"{_FORMS}.\nValues are YAML, and null removes a key."
        self.add_argument("recipe", metavar="RECIPE", help="a YAML file, or the name of a bundled recipe")
        self.add_argument("--nproc-per-node", type=int, metavar="N", help="how many ranks to run on this machine")

    def error(self, message: str) -> NoReturn:
        raise RecipeError(f"{self.prog}: {message}. See `{self.prog} --help`.")


def split_overrides(words: Sequence[str], flags: Collection[str]) -> tuple[list[str], list[tuple[str, str | None]]]:
    """The words for argparse, and each override's key and text (None if its value is missing)."""
    own: list[str] = []
    overrides: list[tuple[str, str | None]] = []
    waiting = list(words)
    while waiting:
        word = waiting.pop(0)
        key, equals, value = word.partition("=")
        is_assignment = equals and re.fullmatch(r"[\w.-]+", key) and (own or not value.endswith((".yaml", ".yml")))
        if key in flags or not (word.startswith("--") or is_assignment):
            own.append(word)
        elif equals:
            overrides.append((key, value))
        else:
            overrides.append((key, waiting.pop(0) if waiting and not waiting[0].startswith("--") else None))
    return own, overrides


def recipe_from(arguments: argparse.Namespace, needs_inputs: bool, rank_count: int | None = None) -> Recipe:
    from recipe_engine.config.loading import check_recipe
    from recipe_engine.config.reader import read_value
    from recipe_engine.config.tree import Findings

    findings = Findings([f"command line: `{word}` belongs to no key. {_FORMS}." for word in arguments.stray])
    if arguments.nproc_per_node is not None and arguments.nproc_per_node < 1:
        raise RecipeError(f"--nproc-per-node must be 1 or more, not {arguments.nproc_per_node}.")
    overrides = []
    for key, text in arguments.overrides:
        if text is None:
            findings.errors.append(f"{key}: the value is missing. {_FORMS}; a switch takes true or false.")
        else:
            overrides.append((key.removeprefix("--"), read_value(text, key, findings)))
    recipe = check_recipe(arguments.recipe, overrides, findings, needs_inputs, rank_count or arguments.nproc_per_node)
    adopt_library_loggers()
    return recipe
