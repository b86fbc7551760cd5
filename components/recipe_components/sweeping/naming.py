"""Gives each run of a grid its folder: the one that it had, or else a new one that is named after its choices."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from recipe_components.sweeping.record import RECORD, Line, as_text

REPORT = "report.html"
_LONGEST_VALUE = 32
_LONGEST_NAME = 100


def log_name(folder: str) -> str:
    """Return the name of the file beside a run's folder that takes its output. A new run's folder must be empty."""
    return f"{folder}.log"


def assign_folders(lines: Sequence[Line], earlier: Sequence[Line]) -> list[Line]:
    """Set the folder of each line, and return the earlier lines that are no part of this grid.

    A run is first looked for by its recipe, so it is kept when a fixed value becomes one of several choices. Then it
    is looked for by its choices, so it goes on when a fixed value changes in a way that a run allows.
    """
    left = {line.folder: line for line in earlier}
    ways: list[Callable[[Line], str]] = [lambda line: line.recipe_hash, lambda line: _canonical(line.overrides)]
    for mark_of in ways:
        folders = {mark_of(line): line.folder for line in left.values()}
        for line in lines:
            if not line.folder and (folder := folders.pop(mark_of(line), None)):
                line.folder = left.pop(folder).folder
    # A Mac's file system tells no capital letters from small ones.
    taken = {RECORD, REPORT, *(name.lower() for line in earlier for name in (line.folder, log_name(line.folder)))}
    for line in (line for line in lines if not line.folder):
        line.folder = folder_name(line.overrides)
        while taken & (names := {line.folder.lower(), log_name(line.folder.lower())}):
            line.folder = f"{line.folder[:_LONGEST_NAME]}_{digest(line.folder + line.recipe_hash)[:6]}"
        taken |= names
    return list(left.values())


def folder_name(choices: Mapping[str, Any]) -> str:
    """Return a name such as `lr-0.0003_rank-8`. One that had to leave something out ends in a hash of the choices."""
    parts, is_whole = [], True
    for key, value in sorted(choices.items()):
        text = as_text(value)
        words = _safe(text.rstrip("/").rpartition("/")[2] if isinstance(value, str) else text)[-_LONGEST_VALUE:]
        parts.append(f"{_safe(_short_key(key, choices))}-{words}".strip("-."))
        is_whole = is_whole and words == text
    name = "_".join(parts).lstrip("+") or "run"
    if is_whole and len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}_{digest(_canonical(choices))[:6]}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _short_key(key: str, keys: Collection[str]) -> str:
    """Return the key's last name, with the one before it if that says little alone or is another key's too."""
    names = key.removesuffix("._target_").removesuffix(".pretrained_model_name_or_path").split(".")
    is_shared = any(other != key and other.endswith(f".{names[-1]}") for other in keys)
    return ".".join(names[-2:] if is_shared or names[-1].isdigit() or names[-1] in ("path", "name") else names[-1:])


def _safe(text: str) -> str:
    """Keep what needs no quotes in a shell, and makes no choice when the folder is named in another sweep."""
    return re.sub(r"[^A-Za-z0-9_.+]+", "-", text).strip("-.")


def _canonical(choices: Mapping[str, Any]) -> str:
    return json.dumps(choices, sort_keys=True)
