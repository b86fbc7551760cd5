"""A run's folder: who may write to it, whether a recipe may resume in it, and its recipe.yaml and summary.json."""

import fcntl
import itertools
import json
import logging
import math
import os
import platform
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from recipe_engine.config.changes import START_ANEW, changes_since, refuse_other_data, refuse_unsafe
from recipe_engine.config.spec import Recipe
from recipe_engine.config.writer import to_yaml
from recipe_engine.errors import RecipeError
from recipe_engine.files import write_atomically
from recipe_engine.mesh import Mesh

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_locks: set[int] = set()


def _drop_inherited_locks() -> None:
    """A data worker outlives a killed run by some seconds, and must not keep the next one out meanwhile."""
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


@contextmanager
def claim_folder(recipe: Recipe) -> Iterator["RunFolder"]:
    """Create or reopen the run's folder, for this process alone. A folder that stays empty is removed again."""
    try:
        path = recipe.output_dir.expanduser().resolve() if recipe.output_dir else _new_folder(recipe.path.stem)
        is_ours_to_remove = recipe.output_dir is None or not path.exists()
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        problem = f"output_dir: cannot use {error.filename} as a folder: {error.strerror}. Give another --output_dir."
        raise RecipeError(problem) from error
    recipe.output_dir = path
    _locks.add(descriptor)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise RecipeError(f"{path} is in use by another process. Wait for it to end. {START_ANEW}") from error
        except OSError as error:
            log.warning(f"{path} cannot be locked ({error.strerror}), so make sure that no other run uses it.")
        yield RunFolder(path, recipe)
    finally:
        _locks.discard(descriptor)
        os.close(descriptor)
        if is_ours_to_remove:
            with suppress(OSError):
                path.rmdir()


def _new_folder(name: str) -> Path:
    stem = Path.cwd() / "outputs" / name / datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    stem.parent.mkdir(parents=True, exist_ok=True)
    while True:
        path = stem.with_name(stem.name + next(suffixes))
        with suppress(FileExistsError):
            path.mkdir()
            return path


class RunFolder:
    """Keeps summary.json current by listening to the logs."""

    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path = path
        self.recipe = recipe
        self.previous = self._read_summary()
        self.summary: dict[str, Any] = {"status": "running", "reason": None, "step": 0, "best_validation": None}
        self.has_checkpoints = any(path.glob("checkpoints/step_*"))
        # A run that left nothing to lose may start over with any recipe.
        self.has_results = self.has_checkpoints or (path / "model").exists() or self.was_finished
        self.changes = self._accepted_changes() if self.has_results else []

    @property
    def was_finished(self) -> bool:
        return self.previous.get("status") == "finished"

    def _read_summary(self) -> dict[str, Any]:
        if all(entry.name.startswith(".") for entry in self.path.iterdir()):
            return {}
        try:
            summary = json.loads((self.path / "summary.json").read_text(encoding="utf-8"))
            version, _ = summary["format_version"], summary["versions"]["recipe-run"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            problem = f"{self.path} is not empty and is not a run's folder, so it is left alone. {START_ANEW}"
            raise RecipeError(problem) from error
        if version > FORMAT_VERSION:
            raise RecipeError(f"{self.path} was written by a newer recipe-run. Upgrade to resume it.")
        return summary

    def _accepted_changes(self) -> list[str]:
        saved = self.path / "recipe.yaml"
        try:
            changes = list(changes_since(saved.read_text(encoding="utf-8"), self.recipe))
        except (OSError, yaml.YAMLError) as error:
            raise RecipeError(f"{saved} cannot be read, so the run cannot be resumed safely. {START_ANEW}") from error
        refuse_unsafe(changes, saved)
        return [str(change) for change in changes]

    def check_data(self, datasets: Mapping[str, Any]) -> None:
        hashes = {slot: str(data.fingerprint) for slot, data in datasets.items() if hasattr(data, "fingerprint")}
        self.summary["data_hashes"] = hashes
        if self.has_results:
            refuse_other_data(self.previous.get("data_hashes", {}).get("dataset"), hashes.get("dataset"), self.path)

    def check_can_continue(self) -> None:
        if self.has_results and not (self.has_checkpoints and "checkpoint" in self.recipe.specs):
            lack = "checkpoint is null" if self.has_checkpoints else "it has no checkpoint"
            raise RecipeError(f"{self.path} holds a result, but cannot be resumed because {lack}. {START_ANEW}")

    def start(self, mesh: Mesh, step: int) -> None:
        for change in self.changes:
            log.warning(f"{change}; the run goes on with that.")
        if step and (before := self.previous.get("precision", mesh.precision)) != mesh.precision:
            log.warning(f"precision is auto, which meant {before} and now means {mesh.precision}.")
        self.summary |= {
            "step": step,
            "device": str(mesh.device),
            "precision": mesh.precision,
            "distributed": mesh.axis_sizes,
            "versions": _versions(),
            "format_version": FORMAT_VERSION,
        }
        self._write()
        write_atomically(self.path / "recipe.yaml", to_yaml(self.recipe))

    def end(self, status: str, reason: str, resume_overrides: Sequence[str] = ()) -> None:
        can_resume = status != "finished" and "checkpoint" in self.recipe.specs
        command = resume_command(self.path, resume_overrides) if can_resume else None
        self.summary |= {"status": status, "reason": reason, "resume_command": command}
        self._write()

    def log(self, split: str, step: int, values: Mapping[str, Any]) -> None:
        self.summary["step"] = step
        if split == "training":
            return
        # The first validation set is the one that counts, and it is logged first.
        best = self.summary["best_validation"]
        loss = values.get("val_loss", math.nan)
        if math.isfinite(loss) and (best is None or (best["split"] == split and loss < best["val_loss"])):
            self.summary["best_validation"] = {"split": split, "step": step, "val_loss": loss}
        self._write()

    def state_dict(self) -> dict[str, Any]:
        return {"best_validation": self.summary["best_validation"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.summary |= state

    def _write(self) -> None:
        write_atomically(self.path / "summary.json", json.dumps(self.summary, indent=2) + "\n")


def resume_command(folder: Path, overrides: Sequence[str] = ()) -> str:
    return shlex.join(["recipe-run", str(folder / "recipe.yaml"), *overrides])


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("recipe-run", "torch", "transformers", "peft"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "not installed"
    return versions
