"""A run's folder: whether a recipe may resume in it, and its recipe.yaml and summary.json."""

import json
import logging
import math
import platform
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from recipe_engine.bindings import from_components
from recipe_engine.config.changes import RATE_SLOTS, START_ANEW, Change, changes_since, recall_lost_paths, refuse_unsafe
from recipe_engine.config.secrets import without_secrets
from recipe_engine.config.spec import Recipe
from recipe_engine.config.writer import to_yaml
from recipe_engine.declarations import DatasetInfo
from recipe_engine.errors import RecipeError
from recipe_engine.files import keep_aside, write_atomically
from recipe_engine.folder_lock import locked_folder, require_shared
from recipe_engine.job_variables import local_rank_count, rank_count
from recipe_engine.mesh import Mesh
from recipe_engine.metric_names import headline_metrics
from recipe_engine.ranks import Ranks
from recipe_engine.run_records import FORMAT_VERSION, RECIPE_AS_RUN, read_summary, recipe_as_run
from recipe_engine.same_base import (
    ACCEPT_CHANGED_BASE,
    WITHOUT_BASE,
    do_without_base,
    hold_commits,
    hold_model_version,
    identify_bases,
    refuse_other_bases,
)
from recipe_engine.same_data import DATA_VERSION, refuse_other_data, with_data_freed

log = logging.getLogger(__name__)


@contextmanager
def claim_folder(recipe: Recipe, ranks: Ranks) -> Iterator["RunFolder"]:
    """Create or reopen the run's folder, for this job alone."""
    with ExitStack() as stack:
        recipe.output_dir = path = ranks.from_first(lambda: stack.enter_context(locked_folder(recipe)))
        require_shared(path, ranks)
        yield ranks.without_timeout(lambda: RunFolder(path, recipe, ranks.is_first))


class RunFolder:
    """Keeps summary.json current by listening to the logs. Only the first rank's writes."""

    def __init__(self, path: Path, recipe: Recipe, is_writer: bool) -> None:
        self.is_writer = is_writer
        self.path = path
        self.recipe = recipe
        self.previous = self._read_summary()
        self.summary: dict[str, Any] = {"status": "running", "reason": None, "step": 0, "best_validation": None}
        self.summary["metrics"] = {}
        self.has_checkpoints = any(path.glob("checkpoints/step_*"))
        # A run that left nothing to lose may start over with any recipe.
        self.has_results = self.has_checkpoints or (path / "model").exists() or self.was_finished
        self.changes = self._accepted_changes() if self.has_results else []

    @property
    def was_finished(self) -> bool:
        return self.previous.get("status") == "finished"

    @property
    def is_complete(self) -> bool:
        """Whether the run has finished under this recipe, and lacks no result that a checkpoint could give back."""
        is_lacking = self.has_checkpoints and from_components("conventions:lacks_result")(self.recipe, self.path)
        return self.was_finished and not (self.changes or is_lacking)

    def _read_summary(self) -> dict[str, Any]:
        if all(entry.name.startswith(".") for entry in self.path.iterdir()):
            return {}
        if (summary := read_summary(self.path)) is None:
            raise RecipeError(f"{self.path} is not empty and is not a run's folder, so it is left alone. {START_ANEW}")
        return summary

    def _accepted_changes(self) -> list[Change]:
        try:
            changes = recall_lost_paths(changes_since(recipe_as_run(self.path), self.recipe), self.recipe)
        except RecipeError as error:
            raise RecipeError(*error.problems, f"So the run cannot be resumed safely. {START_ANEW}") from error
        changes = with_data_freed(changes, self.previous, self.recipe)
        refuse_unsafe(changes, self.path / "recipe.yaml")
        return changes

    def hold_bases(self, ranks: Ranks) -> None:
        """Keep the models at the commits that this run, or the one that it starts from, began with."""
        stored, place = ranks.from_first(self._earlier_record)
        hold_model_version(self.recipe, stored)
        before, self.summary["model_version"] = stored.get("bases", {}), self.recipe.model_version
        if not self.recipe.accept_changed_base:
            hold_commits(self.recipe, before)
        now = ranks.from_first(partial(identify_bases, self.recipe))
        will_restore = self.has_checkpoints if self.has_results else bool(stored)
        if "model" not in now and will_restore and do_without_base(self.recipe, before, place):
            log.warning(WITHOUT_BASE)
            now |= {"model": before["model"]} if "model" in before else {}
        self.summary["bases"] = now
        refuse_other_bases(before, now, self.recipe, place, ACCEPT_CHANGED_BASE)
        hold_commits(self.recipe, now)  # A branch may also move while the run starts or trains.

    def earlier_precision(self) -> str | None:
        """Return the precision of this run so far, or of the one that it starts from."""
        return self._earlier_record()[0].get("precision")

    def _earlier_record(self) -> tuple[Mapping[str, Any], object]:
        if self.has_results:
            return self.previous, self.path
        spec = self.recipe.specs.get("checkpoint")
        found = spec.info.starting_point(spec.settings) if spec and spec.info.starting_point else None
        return found or ({}, self.path)

    def check_data(self, datasets: Mapping[str, Any]) -> None:
        found = {slot: DatasetInfo(data).fingerprint for slot, data in datasets.items()}
        hashes = {slot: str(fingerprint) for slot, fingerprint in found.items() if fingerprint is not None}
        self.summary |= {"data_hashes": hashes, "data_version": DATA_VERSION}
        if style := DatasetInfo(datasets["dataset"]).prompt_style:
            self.summary["prompt_style"] = dict(style)
        if self.has_results:
            before = self.previous.get("data_hashes", {}).get("dataset")
            refuse_other_data(before, hashes.get("dataset"), self.previous, self.recipe, self.path)

    def check_can_continue(self) -> None:
        if self.has_results and "checkpoint" not in self.recipe.specs:
            self._refuse_to_start_over("checkpoint is null" if self.has_checkpoints else "it has no checkpoint")

    def check_goes_on(self, step: int, total_steps: int) -> None:
        """Refuse a run that cannot go on. Call it after the checkpointer has looked, since it may have a copy."""
        if self.has_results and not self.has_checkpoints and step < self.previous.get("step", 1):
            self._refuse_to_start_over("it has no checkpoint")
        rates = [change for change in self.changes if change.slot in RATE_SLOTS]
        if self.was_finished and step == total_steps and rates:
            raise RecipeError(
                f"{self.path} has finished, so it is left as it is: {rates[0]}, but no step would use that. "
                f"To train on, raise step_scheduler.max_steps. {START_ANEW}"
            )

    def _refuse_to_start_over(self, lack: str) -> None:
        raise RecipeError(f"{self.path} holds a result, but cannot be resumed because {lack}. {START_ANEW}")

    def start(self, mesh: Mesh, step: int) -> None:
        for change in self.changes:
            log.warning(f"{change}; the run goes on with that.")
        self.summary |= {
            "step": step,
            "device": str(mesh.device),
            "precision": mesh.precision,
            "distributed": mesh.axis_sizes,
            "versions": _versions(),
            "format_version": FORMAT_VERSION,
        }
        self._write()
        if self.is_writer:
            for rows in self.recipe.given_rows:
                rows.keep_in(self.path)
            self._write_recipe(to_yaml(self.recipe))

    def _write_recipe(self, text: str) -> None:
        own, copy = self.path / "recipe.yaml", self.path / RECIPE_AS_RUN
        is_passed_over = own.is_file() and copy.is_file() and own != self.recipe.path.resolve()
        if is_passed_over and own.read_bytes() not in (b"", copy.read_bytes(), text.encode()):
            keep_aside(own, own, f"was edited, but the run goes on with {self.recipe.path} instead")
        for path in (own, copy):
            write_atomically(path, text)

    def end(self, status: str, reason: str, resume_overrides: Sequence[str] = ()) -> None:
        can_resume = status != "finished" and "checkpoint" in self.recipe.specs and not self.recipe.objects
        command = resume_command(self.path, resume_overrides) if can_resume else None
        reason = without_secrets(str(reason), self.recipe.secrets)
        self.summary |= {"status": status, "reason": reason, "resume_command": command}
        if status == "stopped" and resume_overrides:  # Its own recipe would stop it again, as early stopping does.
            self.summary["stays_stopped"] = True
        self._write()

    def log(self, split: str, step: int, values: Mapping[str, Any]) -> None:
        self.summary["step"] = step
        self.summary["metrics"] |= headline_metrics(split, values)
        if split == "training":
            return
        # The first validation set is the one that counts, and it is logged first.
        best = self.summary["best_validation"]
        loss = values.get("val_loss", math.nan)
        if math.isfinite(loss) and (best is None or (best["split"] == split and loss < best["val_loss"])):
            self.summary["best_validation"] = {"split": split, "step": step, "val_loss": loss}
        self._write()

    def state_dict(self) -> dict[str, Any]:
        return {"best_validation": self.summary["best_validation"], "metrics": dict(self.summary["metrics"])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.summary |= state

    def _write(self) -> None:
        if self.is_writer:
            write_atomically(self.path / "summary.json", json.dumps(self.summary, indent=2) + "\n")


def resume_command(folder: Path, overrides: Sequence[str] = ()) -> str:
    """Return the command that resumes a run. On several nodes, torchrun is to start it with `--no-python`."""
    ranks = ["--nproc-per-node", str(rank_count())] * (1 < rank_count() == local_rank_count())
    return shlex.join(["recipe-run", str(folder / "recipe.yaml"), *ranks, *overrides])


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("recipe-run", "torch", "transformers", "peft"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "not installed"
    return versions
