"""Checks the recipe of every run of a grid, before any starts."""

import json
import logging
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipe_components.sweeping.grid import Override
from recipe_components.sweeping.naming import digest
from recipe_components.sweeping.record import Line, as_text
from recipe_engine import Recipe, RecipeError
from recipe_engine.cli.arguments import recipe_from
from recipe_engine.config.interpolation import escape
from recipe_engine.config.saved import masked
from recipe_engine.config.spec import Spec, map_specs
from recipe_engine.errors import some

_MOST_PROBLEMS = 10


@dataclass
class Run:
    """One point of the grid.

    Attributes:
        source: The recipe's file or name, as it was typed.
        recipe: As it was last checked.
    """

    source: str
    overrides: Sequence[Override]
    rank_count: int
    line: Line
    recipe: Recipe = None  # type: ignore[assignment]

    @property
    def label(self) -> str:
        return " ".join(f"{key}={as_text(value)}" for key, value in self.line.overrides.items())

    def check(self, folder: Path) -> None:
        typed = Namespace(recipe=self.source, overrides=self._flags(folder), stray=[], nproc_per_node=None)
        self.recipe = recipe_from(typed, needs_inputs=True, rank_count=self.rank_count)

    def describe(self) -> None:
        """Fill in the line's overrides, less the secrets that are known so far."""
        secrets = self.recipe.secrets if self.recipe else ()
        self.line.overrides = {own.key: own.shown(secrets) for own in self.overrides if own.is_choice}
        self.line.fixed = {own.key: own.shown(secrets) for own in self.overrides if not own.is_choice}

    def words(self, folder: Path) -> list[str]:
        """Return the arguments of the `recipe-run` command that trains it."""
        ranks = ["--nproc-per-node", str(self.rank_count)] if self.rank_count > 1 else []
        return ["train", self.source, *(f"{flag}={text}" for flag, text in self._flags(folder)), *ranks]

    def _flags(self, folder: Path) -> list[tuple[str, str]]:
        quoted = json.dumps(escape(str(folder)), ensure_ascii=False)
        return [*((f"--{own.key}", own.text) for own in self.overrides), ("--output_dir", quoted)]


def checked_runs(source: str, grid: Iterable[Sequence[Override]], rank_count: int, folder: Path) -> list[Run]:
    """Check all runs as if each were in the sweep's own folder, since their names depend on what is secret."""

    def check(run: Run) -> None:
        try:
            run.check(folder)
        finally:
            run.describe()
        run.line.recipe_hash = recipe_hash(run.recipe)

    runs = [Run(source, overrides, rank_count, Line({}, "")) for overrides in grid]
    check_each(runs, check)
    if twins := _first_twins(runs, lambda run: run.line.recipe_hash):
        remedy = "Remove the choice that is there twice, or the later override that undoes it."
        raise RecipeError(f"Two runs would have the same recipe: {twins}. {remedy}")
    return runs


def refuse_shared_remote(runs: Sequence[Run]) -> None:
    def remote(run: Run) -> str | None:
        return spec.settings.get("remote") if (spec := run.recipe.specs.get("checkpoint")) else None

    if twins := _first_twins(runs, remote):
        raise RecipeError(
            f"checkpoint.remote is the same in two runs, so one would resume from the other's checkpoints: {twins}. "
            "End it with each run's folder, as in 's3://bucket/sweeps${output_dir}'."
        )


def check_each(runs: Sequence[Run], check: Callable[[Run], None]) -> None:
    """Report the problems of all runs together, each once, with the runs that have it."""
    found: dict[str, list[str]] = defaultdict(list)
    for run in runs:
        try:
            check(run)
        except RecipeError as error:
            for problem in error.problems:
                found[problem].append(run.label)
    problems = [
        problem if len(labels) == len(runs) else f"With {some(labels, 2)}: {problem}"
        for problem, labels in found.items()
    ]
    if problems:
        rest = [f"There are {count} more problems."] if (count := len(problems) - _MOST_PROBLEMS) > 0 else []
        raise RecipeError(*problems[:_MOST_PROBLEMS], *rest, "No run was started.")


def recipe_hash(recipe: Recipe, slots: Iterable[str] | None = None) -> str:
    """Return what stands for a recipe, apart from its device, its folder, its secrets and defaults that it repeats."""
    specs = recipe.all_specs
    document = {path: _as_data(specs[path]) for path in (specs if slots is None else specs.keys() & set(slots))}
    document = masked(document | {"seed": recipe.seed, "precision": recipe.precision}, recipe.secrets)
    return digest(json.dumps(document, sort_keys=True, default=str))


def _as_data(spec: Spec) -> Any:
    written = map_specs(spec.written, _as_data)
    defaults = {name for name, value in spec.options.items() if name in spec.defaults and spec.defaults[name] == value}
    return {"_target_": spec.target_name, **{name: written[name] for name in written if name not in defaults}}


def _first_twins(runs: Sequence[Run], mark_of: Callable[[Run], str | None]) -> str | None:
    seen: dict[str, Run] = {}
    for run in runs:
        if (mark := mark_of(run)) and (first := seen.setdefault(mark, run)) is not run:
            return f"one with {first.label}, and one with {run.label}"
    return None


@contextmanager
def warnings_once() -> Iterator[set[str]]:
    """Let each warning about a recipe through only once, however many runs it is about. The set has those so far."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(seen)
        seen.add(record.getMessage())
        return len(seen) > count

    logger = logging.getLogger("recipe_engine.config.loading")
    logger.addFilter(is_new)
    try:
        yield seen
    finally:
        logger.removeFilter(is_new)
