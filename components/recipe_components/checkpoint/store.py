"""A run's checkpoints on the local disk."""

import itertools
import logging
import math
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from recipe_components.callbacks.score import Score
from recipe_components.checkpoint.manifest import MANIFEST, find_damage, read_manifest
from recipe_engine import RecipeError

log = logging.getLogger(__name__)


def name_of(step: int) -> str:
    return f"step_{step:06d}"


def step_of(name: str) -> int | None:
    return int(found[1]) if (found := re.fullmatch(r"step_(\d+)", name)) else None


class CheckpointStore:
    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"
        self._manifests: dict[Path, dict[str, Any]] = {}

    def manifest(self, path: Path) -> dict[str, Any]:
        """Read it only once, or each save would take longer for every checkpoint that is kept."""
        if path not in self._manifests:
            self._manifests[path] = read_manifest(path)
        return self._manifests[path]

    def saved(self) -> list[Path]:
        """The oldest first."""
        found = {path: step for path in self.folder.glob("step_*") if (step := step_of(path.name)) is not None}
        return sorted(found, key=found.__getitem__)

    def has_room_for_precaution(self, size: int) -> bool:
        """Tell whether another checkpoint would fit beside it. One that it replaces gives its room back."""
        replaces = any(self.manifest(path).get("is_precaution") for path in self.saved()[-1:])
        return shutil.disk_usage(self.folder.parent).free >= size * (1 if replaces else 2)

    def ranked(self, score: Score, summary: Mapping[str, Any]) -> dict[Path, float]:
        """Return the scores of the checkpoints that were validated on the run's present data, the best first."""
        manifests = {path: self.manifest(path) for path in self.saved()}
        alike = {path: item for path, item in manifests.items() if score.basis(item) in (None, score.basis(summary))}
        scores = {path: score.of(manifest.get("validation", {})) for path, manifest in alike.items()}
        return {path: scores[path] for path in sorted(scores, key=scores.__getitem__) if scores[path] < math.inf}

    def newest_whole(self) -> tuple[Path | None, dict[Path, str]]:
        """Return the newest whole checkpoint, and what is wrong with each that is newer."""
        damaged: dict[Path, str] = {}
        for path in reversed(self.saved()):
            if not (damage := find_damage(path)):
                return path, damaged
            damaged[path] = damage
        return None, damaged

    def set_aside(self, damaged: dict[Path, str], used: Path) -> None:
        for path, cause in damaged.items():
            names = (path.with_name(f"damaged_{path.name}_{number}") for number in itertools.count(1))
            aside = path.rename(next(name for name in names if not name.exists()))
            log.warning(f"{path} is damaged: {cause}. It is set aside as {aside.name}, and {used.name} is used.")

    def move(self, paths: Iterable[Path], folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for path in paths:
            self._manifests.pop(path, None)
            path.rename(folder / path.name)

    def remove(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self._keep_users_files(path)
            self._manifests.pop(path, None)
            # Renamed first, so that a kill cannot leave half a checkpoint under a good name.
            shutil.rmtree(path.rename(path.with_name(f".{path.name}.pruned")))

    def _keep_users_files(self, path: Path) -> None:
        listed = self.manifest(path).get("files")
        others = [own for own in path.iterdir() if own.name not in (*listed, MANIFEST, ".DS_Store")] if listed else []
        for own in others:
            (kept := self.folder / f"kept_from_{path.name}").mkdir(exist_ok=True)
            names = (kept / (f"{number}_{own.name}" if number else own.name) for number in itertools.count())
            aside = own.rename(next(name for name in names if not os.path.lexists(name)))
            log.warning(f"{path.name} is pruned, and {own.name} is not one of its files, so it is now {aside}.")

    def clear_leftovers(self) -> None:
        for leftover in self.folder.glob(".step_*"):
            if leftover.suffix == ".partial":
                log.warning(f"The save of {leftover.stem[1:]} was cut short, so what there is of it is removed.")
            shutil.rmtree(leftover)


def none_whole(damaged: dict[Path, str]) -> RecipeError:
    causes = (f"{path} is damaged: {cause}." for path, cause in damaged.items())
    return RecipeError(*causes, "No checkpoint is whole. Restore one from a copy, or start a new run.")


def checkpoint_in(place: Path) -> Path | None:
    """The checkpoint that is named, or the newest whole one of the run that is. Nothing there is changed."""
    if step_of(place.name) is not None or (place / "model.json").is_file():
        if place.is_dir() and (damage := find_damage(place)):
            raise RecipeError(f"{place} is damaged: {damage}. Name another checkpoint.")
        return place if place.is_dir() else None
    path, damaged = CheckpointStore(place.parent if place.name == "checkpoints" else place).newest_whole()
    if damaged and not path:
        raise none_whole(damaged)
    for newer, cause in damaged.items():
        log.warning(f"{newer} is damaged: {cause}. {path} is used.")
    return path
