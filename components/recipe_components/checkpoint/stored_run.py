"""A run's folder, opened to use what it has trained."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from recipe_components.building.builder import TrainedWeights
from recipe_components.callbacks.score import Score
from recipe_components.checkpoint.encoding import read_shared_state
from recipe_components.checkpoint.manifest import read_manifest
from recipe_components.checkpoint.store import CheckpointStore, checkpoint_in, name_of, step_of
from recipe_components.models.info import token_list
from recipe_engine import Recipe, RecipeError
from recipe_engine.config.changes import WEIGHT_SLOTS, changes_since
from recipe_engine.config.interpolation import escape
from recipe_engine.config.loading import check_recipe, python_overrides
from recipe_engine.config.slots import GROUPS, SLOTS
from recipe_engine.config.tree import Findings
from recipe_engine.declarations import BaseIdentity
from recipe_engine.errors import first_line, some
from recipe_engine.files import with_home
from recipe_engine.run_records import is_run, read_summary, recipe_as_run
from recipe_engine.same_base import (
    WITHOUT_BASE,
    do_without_base,
    hold_commits,
    hold_model_version,
    identify_bases,
    refuse_other_bases,
)

log = logging.getLogger(__name__)

# Reading these could ask for secrets, or for libraries that only training needs.
_UNREAD = [
    *(key for key, slot in SLOTS.items() if slot.only_in_training),
    *(key for key, group in GROUPS.items() if group.other.only_in_training),
    *(f"checkpoint.{option}" for option in ("remote", "remote_options", "restore_from", "restore")),
]


class StoredRun:
    """Opens a run's folder, or one of its checkpoints.

    Args:
        objects: From the program that began the run, those that its recipe.yaml cannot name.

    Attributes:
        named_checkpoint: The checkpoint, if that is what was named.
    """

    def __init__(
        self, path: str | Path, accept_changed_base: bool = False, objects: Mapping[str, Any] | None = None
    ) -> None:
        self.accept_changed_base, self.objects = accept_changed_base, objects
        self.typed, source = path, with_home(path).resolve()
        self.named_checkpoint = source if source.parent.name == "checkpoints" else None
        self.folder = source.parent.parent if self.named_checkpoint else source
        self.summary = read_summary(self.folder) or {}
        if not (is_run(self.folder) and (self.folder / "recipe.yaml").is_file()):
            raise RecipeError(f"{path} is not a run's folder, or a checkpoint in one. Name the run's output_dir.")
        self.store, self.result = CheckpointStore(self.folder), self.folder / "model"
        self.recipe = self.recipe_with({})
        self._warn_of_edits()

    def _warn_of_edits(self) -> None:
        with suppress(RecipeError):  # Then there is nothing to compare with.
            for change in changes_since(recipe_as_run(self.folder), self.recipe):
                if change.slot in WEIGHT_SLOTS and not change.safe:
                    log.warning(f"recipe.yaml was edited after the run: {change}. What was learned may not fit that.")

    def recipe_with(self, overrides: Mapping[str, Any]) -> Recipe:
        changes = python_overrides({**dict.fromkeys(_UNREAD), "output_dir": escape(str(self.folder)), **overrides})
        recipe = check_recipe(self.folder / "recipe.yaml", changes, Findings(), needs_inputs=None, objects=self.objects)
        recipe.accept_changed_base = self.accept_changed_base
        hold_commits(recipe, {} if self.accept_changed_base else self.summary.get("bases", {}))
        hold_model_version(recipe, self.summary)
        return recipe

    def checked_base(self, checkpoint: Path | None) -> BaseIdentity | None:
        """Identify the base model, and refuse another than that of the checkpoint, or with None of the run."""
        recipe = replace(self.recipe, models={})
        earlier, now = read_manifest(checkpoint) if checkpoint else self.summary, identify_bases(recipe)
        if checkpoint and self.do_without_base(recipe):
            log.warning(WITHOUT_BASE)
            return BaseIdentity(**base) if (base := earlier.get("bases", {}).get("model")) else None
        refuse_other_bases(earlier.get("bases", {}), now, recipe, self.typed, "--accept-changed-base")
        hold_commits(recipe, now)
        return BaseIdentity(**now["model"]) if "model" in now else None

    def do_without_base(self, recipe: Recipe) -> bool:
        """Call it only for a tokenizer, or for a model that is to get a checkpoint's weights."""
        return do_without_base(recipe, self.summary.get("bases", {}), self.folder)

    def stop_tokens(self, checkpoint: Path | None) -> list[int]:
        """A checkpoint lists the stop tokens of the data, and so does a result that is one of transformers' models."""
        if listing := checkpoint or next(reversed(self.store.saved()), None):
            return list(read_manifest(listing).get("stop_tokens", ()))
        path = self.result / "generation_config.json"
        try:
            own = json.loads(path.read_bytes()).get("eos_token_id") if path.is_file() else None
        except (OSError, ValueError) as error:
            raise RecipeError(f"{path} cannot be read: {first_line(error)}. Restore or delete it.") from error
        return token_list(own)

    def checkpoint(self, step: str | None) -> Path:
        """Return the checkpoint of a step's number or of "best". With None, the one named, or else the newest."""
        if step is not None and self.named_checkpoint:
            raise RecipeError(
                f"--step: {self.typed} is a checkpoint already. Name the run's folder, or leave --step out."
            )
        if step is None:
            place = self.named_checkpoint or self.folder
        else:
            place = self._best() if step == "best" else self._of_step(step)
        if not (checkpoint := checkpoint_in(place)):
            raise RecipeError(f"{place} has no checkpoint. The result of a run with `checkpoint: null` is its model/.")
        return checkpoint

    def _best(self) -> Path:
        options = self.recipe.specs["checkpoint"].options if "checkpoint" in self.recipe.specs else {}
        score = Score(**{key.removeprefix("best_"): item for key, item in options.items() if key.startswith("best_")})
        if not (ranked := self.store.ranked(score, self.summary)):
            raise RecipeError(
                "--step best: no checkpoint is of a validated step. In a new run, set checkpoint.keep_best."
            )
        path, best = next(iter(ranked)), self.summary.get("best_validation")
        if score == Score() and best and best["step"] != step_of(path.name):
            log.warning(f"Step {best['step']} validated best, but has no checkpoint here. The best that has is used.")
        return path

    def _of_step(self, step: str) -> Path:
        path = self.store.folder / (name_of(int(step)) if step.isdigit() else step)
        if path not in self.store.saved():
            steps = some((str(step_of(saved.name)) for saved in reversed(self.store.saved())), 10) or "none"
            raise RecipeError(f"--step: the run has no checkpoint of step {step}. It has {steps}.")
        return path


def stored_run(run: str | Path | StoredRun, accept_changed_base: bool) -> StoredRun:
    return run if isinstance(run, StoredRun) else StoredRun(run, accept_changed_base)


def weights_in(checkpoint: Path) -> TrainedWeights:
    return TrainedWeights(checkpoint, lambda model: read_shared_state(checkpoint, "model"))
