"""Saving a run, and finding the checkpoint to resume it from."""

import itertools
import logging
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from recipe_components.checkpoint.encoding import read_state, write_state
from recipe_components.checkpoint.manifest import find_damage, write_manifest
from recipe_components.checkpoint.named_state import changing_tensors, load_model, load_optimizer, optimizer_state
from recipe_engine.errors import RecipeError, TrainingError
from recipe_engine.files import published_folder

log = logging.getLogger(__name__)


class Checkpointer:
    """Saves to `checkpoints/step_NNNNNN/`, and resumes from the newest checkpoint there that is whole.

    Args:
        keep_last: How many checkpoints to keep. By default, all.
    """

    def __init__(self, output_dir: Path, keep_last: PositiveInt | None = None) -> None:
        self.folder = output_dir / "checkpoints"
        self.keep_last = keep_last

    def save(self, step: int, parts: Mapping[str, Any]) -> None:
        model, path = parts["model"], self.folder / f"step_{step:06d}"
        others = {name: part.state_dict() for name, part in parts.items() if name not in ("model", "optimizer")}
        try:
            with published_folder(path) as draft:
                write_state(changing_tensors(model), draft / "model")
                write_state(optimizer_state(parts["optimizer"], model), draft / "optimizer")
                write_state(others, draft / "rank_0")
                write_manifest(draft, step)
        except OSError as error:
            raise TrainingError(f"{path} could not be saved: {error}. Earlier checkpoints are untouched.") from error
        for old in self._saved()[: -self.keep_last] if self.keep_last else ():
            # Renamed first, so that a kill cannot leave half a checkpoint under a good name.
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.pruned")))

    def restore(self, parts: Mapping[str, Any]) -> None:
        path = self._newest_whole()
        for leftover in self.folder.glob(".step_*"):
            shutil.rmtree(leftover)
        if path is None:
            return
        load_model(parts["model"], read_state(path / "model", lazily=True), str(path))
        load_optimizer(parts["optimizer"], parts["model"], read_state(path / "optimizer", lazily=True))
        for name, state in read_state(path / "rank_0").items():
            if name in parts:
                parts[name].load_state_dict(state)
        log.info(f"Resuming from {path}")

    def _saved(self) -> list[Path]:
        found = [path for path in self.folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step_")))

    def _newest_whole(self) -> Path | None:
        damaged: dict[Path, str] = {}
        for path in reversed(self._saved()):
            if damage := find_damage(path):
                damaged[path] = damage
                continue
            for newer, cause in damaged.items():
                names = (newer.with_name(f"damaged_{newer.name}_{number}") for number in itertools.count(1))
                aside = newer.rename(next(name for name in names if not name.exists()))
                log.warning(f"{newer} is damaged: {cause}. It is set aside as {aside.name}, and {path.name} is used.")
            return path
        if damaged:
            causes = (f"{path} is damaged: {cause}." for path, cause in damaged.items())
            raise RecipeError(*causes, "No checkpoint is whole. Restore one from a copy, or give another --output_dir.")
        return None
