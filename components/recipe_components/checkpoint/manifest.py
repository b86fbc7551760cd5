"""The list of a checkpoint's files, by which a damaged checkpoint is told from a whole one."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recipe_engine import RecipeError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


def write_manifest(folder: Path, facts: Mapping[str, Any], files: Mapping[str, Any]) -> None:
    manifest = {"format_version": FORMAT_VERSION, **facts, "files": dict(sorted(files.items()))}
    (folder / MANIFEST).write_text(json.dumps(manifest | {"sha256": _digest(manifest)}, indent=2), encoding="utf-8")


def parse_manifest(text: bytes, place: object) -> dict[str, Any] | None:
    """Return the manifest's contents, or None if it is damaged."""
    try:
        manifest = json.loads(text)
        stated = manifest.pop("sha256", None)
        if stated not in (None, _digest(manifest)):
            return None
        if manifest["format_version"] > FORMAT_VERSION:
            raise RecipeError(f"{place} was written by a newer recipe-run. Upgrade to use it.")
        # A name with a path in it would have a download write outside the checkpoint's folder.
        are_plain = all(name == Path(name).name and name[0] != "." for name in manifest["files"])
        return manifest if are_plain and "model.json" in manifest["files"] else None
    except (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError):
        return None


def read_manifest(folder: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged."""
    path = folder / MANIFEST
    return (parse_manifest(path.read_bytes(), folder) if path.is_file() else None) or {}


def find_damage(folder: Path) -> str | None:
    try:
        if not (manifest := read_manifest(folder)):
            return f"its {MANIFEST} is missing or unreadable"
        for name, description in manifest["files"].items():
            if not (folder / name).is_file():
                return f"{name} is missing"
            if describe(folder / name) != description:
                return f"{name} has changed since it was saved"
    except OSError as error:  # That may pass, so the checkpoint is not given up for it.
        raise RecipeError(f"{error.filename or folder} cannot be read: {error.strerror}. Mend that first.") from error
    return None


def describe(path: Path) -> dict[str, int | str]:
    with path.open("rb") as file:
        return {"size": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def _digest(manifest: Mapping[str, Any]) -> str:
    """No later format may change this, or this release would take its checkpoints for damaged ones."""
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
