"""What a run's folder remembers of the run. Its checkpoints stand in for a record that is lost."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from recipe_engine.config.changes import START_ANEW
from recipe_engine.errors import RecipeError

FORMAT_VERSION = 1
# Users edit recipe.yaml, so an edit can only be told by a copy that they leave alone.
RECIPE_AS_RUN = "recipe_as_run.yaml"
_IN_MANIFESTS = (
    "step",
    "bases",
    "precision",
    "distributed",
    "data_version",
    "model_version",
    "prompt_style",
    "evaluator_hashes",
)


def is_run(folder: Path) -> bool:
    has_record = any((folder / name).is_file() for name in ("summary.json", RECIPE_AS_RUN))
    return has_record or bool(_in_checkpoints(folder, "manifest.json"))


def recipe_as_run(folder: Path) -> Path:
    """Return the file of the recipe that the run last started with. Release 0.1.0 kept no copy but its checkpoints'."""
    if (folder / RECIPE_AS_RUN).is_file() and (folder / RECIPE_AS_RUN).stat().st_size:
        return folder / RECIPE_AS_RUN
    whole = (path for path in _in_checkpoints(folder, "recipe.yaml") if _has_listed_size(path))
    return next(whole, folder / "recipe.yaml")


def read_summary(folder: Path) -> dict[str, Any] | None:
    """Read summary.json, or else what the newest checkpoint says of the same. Return None if it is no run's folder."""
    if summary := _object_in(folder / "summary.json"):
        version, versions = summary.get("format_version"), summary.get("versions")
        if not (isinstance(version, int) and isinstance(versions, dict) and "recipe-run" in versions):
            return None
        if version > FORMAT_VERSION:
            raise RecipeError(f"{folder} was written by a newer recipe-run. Upgrade to resume it. {START_ANEW}")
        return summary
    for manifest in map(_object_in, _in_checkpoints(folder, "manifest.json")):
        if {"format_version", "step", "files"} <= manifest.keys():
            hashes = {"dataset": manifest.get("data_hash")}
            known = {key: manifest[key] for key in _IN_MANIFESTS if key in manifest}
            return {"status": "stopped", "best_validation": None, "data_hashes": hashes, **known}
    return {} if (folder / RECIPE_AS_RUN).is_file() else None


def logs_in(folder: Path, patterns: Sequence[str] = ("training", "validation*", "evaluation_*")) -> list[Path]:
    """List the run's logs. A user's file may have a name like theirs, but does not begin as their lines do."""
    return [path for pattern in patterns for path in sorted(folder.glob(f"{pattern}.jsonl")) if _is_log(path)]


def _is_log(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64)
    is_torn = not start.endswith(b"\n") and len(start) < 64 and b'{"step": '.startswith(start[:9])
    return is_torn or bool(re.match(rb'\{"step": \d+, "timestamp"', start))


def _in_checkpoints(folder: Path, name: str) -> list[Path]:
    """List the files of that name, the newest checkpoint's first."""
    return sorted(folder.glob(f"checkpoints/step_*/{name}"), key=lambda path: (len(str(path)), path), reverse=True)


def _has_listed_size(path: Path) -> bool:
    with suppress(KeyError, TypeError):
        return bool(_object_in(path.with_name("manifest.json"))["files"][path.name]["size"] == path.stat().st_size)
    return False


def _object_in(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}
