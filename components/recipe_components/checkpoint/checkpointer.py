"""Saving a run, and finding the checkpoint to resume it from."""

import logging
import math
import shutil
import threading
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from recipe_components.callbacks.score import Mode, Score, check_validation, validation_hashes
from recipe_components.checkpoint.background import Background
from recipe_components.checkpoint.base_copy import keep_base_files
from recipe_components.checkpoint.encoding import Encoded
from recipe_components.checkpoint.manifest import read_manifest
from recipe_components.checkpoint.mirror import Mirror
from recipe_components.checkpoint.named_state import optimizer_state
from recipe_components.checkpoint.remote import Remote, checkpoints_at
from recipe_components.checkpoint.restoring import Extent, resume, start_from, starting_point
from recipe_components.checkpoint.snapshot import Snapshot
from recipe_components.checkpoint.store import CheckpointStore, checkpoint_in, name_of, none_whole
from recipe_engine import BaseRecipe, Callback, Mesh, OptionError, Recipe
from recipe_engine.config.values import NameOrPath
from recipe_engine.declarations import SchedulerInfo
from recipe_engine.errors import NoEffect
from recipe_engine.files import sync, with_home
from recipe_engine.run_records import logs_in

log = logging.getLogger(__name__)


class Checkpointer(Callback):
    """Saves to `checkpoints/step_NNNNNN/`, and resumes from the newest checkpoint that is whole.

    Args:
        keep_last: How many of the newest checkpoints to keep. By default, all that were asked for.
        keep_best: Also save and keep those of this many best validations.
        best_metric: The key of the validation log that decides which are best.
        best_mode: Whether a lower or a higher metric is better.
        best_split: `validation` or `validation_<name>`. By default, the first set.
        background: Write while training goes on. That takes a copy of the state in the host's memory.
        remote: An fsspec URL, such as `s3://bucket/runs/a`, to copy checkpoints to and to resume from.
        remote_options: For fsspec, such as `endpoint_url`. They also apply to a URL in `restore_from`.
        remote_retries: How often a failed copy is tried again before it is left for the next save.
        restore_from: Another run, or one checkpoint of it, to start from while this run has no checkpoint of its own.
        restore: What to take from there. `all` goes on from its step; the others start at step 0.
    """

    def __init__(
        self,
        output_dir: Path,
        mesh: Mesh,
        keep_last: PositiveInt | None = None,
        keep_best: NonNegativeInt = 0,
        best_metric: str = "val_loss",
        best_mode: Mode = "min",
        best_split: str | None = None,
        background: bool = False,
        remote: str | None = None,
        remote_options: dict[str, Any] | None = None,
        remote_retries: NonNegativeInt = 5,
        restore_from: NameOrPath | None = None,
        restore: Extent = "all",
    ) -> None:
        # All ranks write and read a checkpoint. Only the first chooses, copies and prunes them.
        self.ranks = mesh.ranks
        self.writing_ranks = replace(mesh.ranks, channel="checkpoints")
        self.store = CheckpointStore(output_dir)
        self.keep_last, self.keep_best = keep_last, keep_best
        self.score = Score(best_metric, best_mode, best_split)
        self.in_background = background
        self.writer = Background()
        self.abandoned = threading.Event()
        self.remote_options = remote_options or {}
        self.mirror = None
        if remote and self.ranks.is_first:
            storage = Remote(remote, self.remote_options, "remote")
            if Path(storage.root).resolve() == output_dir and not storage.files.async_impl:
                raise OptionError("remote", "is the run's own folder. Name a place for its copy.")
            self.mirror = Mirror(storage, self.store, remote_retries, self.abandoned)
        self.restore_from, self.extent = restore_from, restore
        self.run_id: str | None = uuid.uuid4().hex
        # Downloads stay hidden until the run has started, so that a refusal leaves the folder as it was.
        self.incoming = output_dir / ".incoming"
        self.fetched: Path | None = None
        self.damaged: dict[Path, str] = {}
        self.has_stepped = False

    def restore(self, run: BaseRecipe) -> None:
        self._clear_incoming()
        try:
            with run.recipe.specs["checkpoint"].blamed():
                if own := self.ranks.from_first(self._find_own):
                    self._resume(run, *own)
                elif self.restore_from:
                    start_from(run, *self.ranks.from_first(partial(self._find, self.restore_from)), self.extent)
        except BaseException:
            self._clear_incoming()
            raise

    def _clear_incoming(self) -> None:
        if self.ranks.is_first:
            shutil.rmtree(self.incoming, ignore_errors=True)

    def _find_own(self) -> tuple[Path, object] | None:
        local, self.damaged = self.store.newest_whole()
        self.fetched = self.mirror.fetch_if_newer(local, self.incoming) if self.mirror else None
        if self.mirror and self.fetched:
            return self.fetched, self.mirror.remote.place_of(self.fetched.name)
        if self.damaged and not local:
            raise none_whole(self.damaged)
        return (local, local) if local else None

    def _resume(self, run: BaseRecipe, path: Path, place: object) -> None:
        changes = resume(run, path, place)
        # A source that is gone reads as a change too, because its path can no longer be made absolute.
        is_there = self.restore_from and ("://" in self.restore_from or Path(self.restore_from).exists())
        if is_there and any(change.key == "checkpoint.restore_from" for change in changes):
            remedy = "Give another --output_dir, or --checkpoint.restore_from null to go on."
            raise OptionError("restore_from", f"would be ignored: this run has checkpoints. {remedy}")
        for change in changes if self.fetched else ():
            log.warning(f"{change}; the run goes on with that.")
        self.store.set_aside(self.damaged, path)
        self.run_id = read_manifest(path).get("run_id")
        log.info(f"Resuming from {place}")

    def _find(self, source: str) -> tuple[Path, object]:
        """The checkpoint on this machine, and what to call it."""
        place: object
        if "://" in source:
            remote, names = checkpoints_at(source, self.remote_options, "restore_from")
            with remote.refusing():
                path = remote.download_newest(names, self.incoming)
            place = remote.place_of(path.name) if path else remote.label
        else:
            path = checkpoint_in(with_home(source))
            place = path or source
        if path is None:
            remedy = "Name a run's folder, or one of its checkpoints/step_... folders."
            raise OptionError("restore_from", f"names {place}, where there is no whole checkpoint. {remedy}")
        return path, place

    def on_start(self, run: BaseRecipe) -> None:
        keep_base_files(run, is_fresh=not (self.fetched or self.store.saved()))
        if not self.ranks.is_first:
            return
        self.store.clear_leftovers()
        if self.restore_from and not (self.fetched or self.store.saved()):  # They are those of an abandoned attempt.
            for path in logs_in(run.output_dir):
                path.unlink()
        if self.fetched:
            self.store.folder.mkdir(exist_ok=True)
            for path in [*self.fetched.iterdir(), *self.incoming.glob("*.jsonl")]:
                sync(path)
            for path in self.incoming.glob("*.jsonl"):
                path.replace(run.output_dir / path.name)
            self.fetched.rename(self.store.folder / self.fetched.name)
        self._clear_incoming()
        self._after_write(run)

    def after_validation(self, run: BaseRecipe) -> None:
        if not self.keep_best:
            return
        self.score.require_in(run.validation, "checkpoint.best_metric")
        self._wait_for_write(run)
        if self.ranks.is_first:
            to_beat = [*self._ranked(run).values(), *[math.inf] * self.keep_best][self.keep_best - 1]
            if self.score.of(run.validation) < to_beat:
                run.step_scheduler.request("save")

    def _ranked(self, run: BaseRecipe) -> dict[Path, float]:
        return self.store.ranked(self.score, validation_hashes(run.summary))

    def save(self, run: BaseRecipe) -> None:
        self._wait_for_write(run)
        is_precaution = SchedulerInfo(run.step_scheduler).is_save_a_precaution
        snapshot = Snapshot(run, {"run_id": self.run_id, "is_precaution": is_precaution})
        size = sum(self.ranks.gather(snapshot.nbytes)) if is_precaution else 0
        if size and not self.ranks.from_first(partial(self.store.has_room_for_precaution, size)):
            return log.warning(f"Step {run.step} is not saved, or the disk would have no room for the last step.")
        write = partial(snapshot.write, self.store.folder / name_of(run.step), self.writing_ranks, self.abandoned)
        is_last = run.step_scheduler.stop_reason or run.step == run.step_scheduler.total_steps
        # A signal may have reached only some ranks by now.
        if self.in_background and self.ranks.all(not is_last):
            if self.ranks.all(snapshot.can_detach):
                snapshot.detach()
                return self.writer.start(write)
            self.in_background = False
            log.warning("checkpoint.background has no effect: the swapped state is too large to copy in memory.")
        write()
        self._after_write(run)

    def after_step(self, run: BaseRecipe) -> None:
        if not self.has_stepped:  # A state that cannot be saved is to be found now, and not hours later.
            self.has_stepped = True
            Encoded({"optimizer": optimizer_state(run.optimizer, run.model)})
        if self.writer.has_ended:
            self._wait_for_write(run)
        if self.mirror and self.mirror.poll():
            self._prune(run)

    def on_close(self, run: BaseRecipe) -> None:
        try:
            if not isinstance(run.error, KeyboardInterrupt):
                self._wait_for_write(run)
                if run.error is None:
                    self.ranks.from_first(partial(self._finish_copy, run))
                else:  # Other ranks may be gone.
                    self._finish_copy(run)
        finally:
            self.abandoned.set()

    def _finish_copy(self, run: BaseRecipe) -> None:
        if self.mirror:
            self.mirror.finish()
            self._prune(run)

    def _wait_for_write(self, run: BaseRecipe) -> None:
        if self.writer.thread:
            self.writer.wait()
            self._after_write(run)

    def _after_write(self, run: BaseRecipe) -> None:
        if self.mirror:
            self.mirror.catch_up()
        if self.ranks.is_first:
            self._prune(run)

    def _prune(self, run: BaseRecipe) -> None:
        best = list(self._ranked(run))[: self.keep_best] if self.keep_best else []
        if best:
            run.summary["best_checkpoint"] = str(best[0].relative_to(run.output_dir))
        older = [path for path in self.store.saved()[: -(self.keep_last or 1)] if path not in best]
        old = (path for path in older if self.keep_last or self.store.manifest(path).get("is_precaution"))
        self.store.remove(path for path in old if not self.mirror or path.name in self.mirror.verified)

    starting_point = staticmethod(starting_point)

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        if options["keep_best"]:
            yield from check_validation(recipe, "keep_best", "best_split", options["best_split"])
        for needed, dependents in (
            ("keep_best", {"best_metric": "val_loss", "best_mode": "min", "best_split": None}),
            ("restore_from", {"restore": "all"}),
        ):
            for option, default in dependents.items():
                if not options[needed] and options[option] != default:
                    yield OptionError(option, f"has no effect without {needed}. Set that too, or remove this.")
        is_remote = options["remote"] or "://" in (options["restore_from"] or "")
        if options["remote_options"] and not is_remote:
            yield NoEffect("remote_options", "has no effect without a URL in remote or restore_from.")
        if options["remote_retries"] != 5 and not options["remote"]:
            yield NoEffect("remote_retries", "has no effect without remote. Set that too, or remove this.")
