"""What a run's folder says. It may be half written, and it may be somebody else's."""

import json
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from recipe_engine import RecipeError
from recipe_engine.config.dotted import dotted
from recipe_engine.config.saved import masked, read_saved
from recipe_engine.metric_names import EVALUATION


@dataclass
class Series:
    """A value that was not finite is NaN."""

    steps: array = field(default_factory=lambda: array("d"))
    values: array = field(default_factory=lambda: array("d"))


@dataclass
class Run:
    """`logs` has the figures by split and name, and `settings` the recipe's values by dotted key."""

    folder: Path
    label: str
    summary: dict[str, Any]
    recipe: str
    settings: dict[str, str]
    logs: dict[str, dict[str, Series]]


def read_runs(paths: Sequence[Path]) -> list[Run]:
    if problems := [_not_a_run(path) for path in paths if not _is_run(path)]:
        raise RecipeError(*problems)
    folders = list(dict.fromkeys(path.resolve() for path in paths))
    return [_read_run(folder, _label(folder, folders)) for folder in folders]


def _is_run(path: Path) -> bool:
    return any((path / name).is_file() for name in ("summary.json", "training.jsonl"))


def _not_a_run(path: Path) -> str:
    if not path.is_dir():
        return f"{path} is not a folder. Name a run's folder, which has its summary.json."
    remedy = (
        f"For the runs in it, name {path}/*." if any(map(_is_run, path.iterdir())) else "Name one that has started."
    )
    return f"{path} is not a run's folder: it has no summary.json or training.jsonl. {remedy}"


def _label(folder: Path, folders: Sequence[Path]) -> str:
    """The shortest end of its path that no other has. A time alone would not say which recipe it is."""
    length = 2 if re.fullmatch(r"\d{4}-\d\d-\d\d_[\d_-]+", folder.name) else 1
    while any(other != folder and other.parts[-length:] == folder.parts[-length:] for other in folders):
        length += 1
    return str(Path(*folder.parts[-length:]))


def _read_run(folder: Path, label: str) -> Run:
    summary, recipe, settings = {}, "", {}
    with suppress(OSError, ValueError, TypeError):
        summary = dict(json.loads((folder / "summary.json").read_bytes()))
    with suppress(RecipeError):
        if not (folder / "recipe.yaml").is_symlink():  # It is shown whole, so it must not be some other file.
            document = masked(read_saved(folder / "recipe.yaml"))  # An earlier release may have left secrets in it.
            recipe, settings = yaml.safe_dump(document, sort_keys=False, allow_unicode=True), dotted(document)
    paths = [folder / "training.jsonl", *sorted(folder.glob("validation*.jsonl"))]
    logs = {path.stem: _read_series(path) for path in paths}
    by_evaluator = {
        path.stem.removeprefix(EVALUATION): _read_series(path) for path in sorted(folder.glob(f"{EVALUATION}*.jsonl"))
    }
    logs["evaluation"] = {
        f"{name}/{key}": own for name, log in by_evaluator.items() for key, own in log.items() if key != "epoch"
    }
    return Run(folder, label, summary, recipe, settings, logs)


def _read_series(path: Path) -> dict[str, Series]:
    figures: dict[str, Series] = defaultdict(Series)
    for line in lines_of(path):
        step = line.pop("step")
        for name, value in line.items():
            if value is None or type(value) in (int, float):
                figures[name].steps.append(step)
                figures[name].values.append(value if value is not None and abs(value) < 1e300 else math.nan)
    return dict(figures)


def lines_of(path: Path) -> Iterator[dict[str, Any]]:
    """Read the whole lines of a log, whose last may still be being written."""
    if not path.is_file():
        return
    try:
        with path.open("rb") as file:
            for text in file:
                try:
                    line = json.loads(text)
                except ValueError:
                    continue
                if isinstance(line, dict) and type(line.get("step")) is int:
                    yield line
    except OSError as error:
        raise RecipeError(f"{path} cannot be read: {error.strerror}.") from error
