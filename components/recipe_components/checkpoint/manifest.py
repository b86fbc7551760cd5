"""The list of a checkpoint's files, by which a damaged checkpoint is told from a whole one."""

import hashlib
import json
from pathlib import Path

from recipe_engine.errors import RecipeError

FORMAT_VERSION = 1
_NAME = "manifest.json"


def write_manifest(folder: Path, step: int) -> None:
    manifest = {"format_version": FORMAT_VERSION, "step": step, "files": _describe(folder)}
    (folder / _NAME).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def find_damage(folder: Path) -> str | None:
    try:
        manifest = json.loads((folder / _NAME).read_text(encoding="utf-8"))
        if manifest["format_version"] > FORMAT_VERSION:
            raise RecipeError(f"{folder} was written by a newer recipe-run. Upgrade to resume from it.")
        listed = dict(manifest["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return f"its {_NAME} is missing or unreadable"
    found = _describe(folder)
    for name, description in listed.items():
        if found.get(name) != description:
            return f"{name} has changed since it was saved" if name in found else f"{name} is missing"
    return None


def _describe(folder: Path) -> dict[str, dict[str, int | str]]:
    described: dict[str, dict[str, int | str]] = {}
    for path in sorted(folder.iterdir()):
        if path.name != _NAME and path.is_file():
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            described[path.name] = {"size": path.stat().st_size, "sha256": digest}
    return described
