"""Saving a run, and resuming it."""

import logging
import math
import threading
import uuid
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from recipe_components.callbacks.score import BY_METRIC, Mode, Score
from recipe_components.checkpoint.background import Background
from recipe_components.checkpoint.base_copy import keep_base_files
from recipe_components.checkpoint.encoding import Encoded
from recipe_components.checkpoint.finding import Finder, Found
from recipe_components.checkpoint.first_weights import first_weights_in
from recipe_components.checkpoint.manifest import read_manifest
from recipe_components.checkpoint.mirror import Mirror
from recipe_components.checkpoint.named_state import optimizer_state
from recipe_components.checkpoint.options import check_checkpoint_options, refuse_ignored_source
from recipe_components.checkpoint.remote import Remote
from recipe_components.checkpoint.restoring import (
    AT_ITS_STEP,
    FRESH_OPTIMIZER,
    Extent,
    resume,
    start_from,
    starting_point,
)
from recipe_components.checkpoint.rollback import has_gone_back, own_step_named, set_aside_after
from recipe_components.checkpoint.snapshot import Snapshot
from recipe_components.checkpoint.store import CheckpointStore, name_of
from recipe_engine import BaseRecipe, Callback, Mesh, OptionError
from recipe_engine.config.values import NameOrPath
from recipe_engine.declarations import SchedulerInfo
from recipe_engine.run_records import logs_in

log = logging.getLogger(__name__)


class Checkpointer(Callback):
    """Saves to `checkpoints/step_NNNNNN/`, and resumes from the newest checkpoint that is whole.

    Args:
        keep_last: How many of the newest checkpoints to keep. By default, all that were asked for.
        keep_best: Also save and keep those of this many best validations.
        best_metric: The key of the validation log that decides which are best, or an evaluator's metric, such as
            `task/exact_match`.
        best_mode: Whether a lower or a higher metric is better. By default higher for accuracy, F1, rewards and an
            evaluator's scores, and else lower.
        best_split: `validation` or `validation_<name>`. By default, the first set.
        background: Write while training goes on. That takes a copy of the state in the host's memory.
        remote: An fsspec URL, such as `s3://bucket/runs/a`, to copy checkpoints to and to resume from.
        remote_options: For fsspec, such as `endpoint_url`. They also apply to a URL in `restore_from`.
        remote_retries: How often a failed copy is tried again before it is left for the next save.
        restore_from: Another run, or one checkpoint of it, to start from while this run has no checkpoint of its own.
            Or one of this run's own checkpoints, to go back to once. The later ones are then set aside.
        restore: What to take from there. `all` goes on from its step, and so does `all_but_optimizer`, with a fresh
            optimizer. The others start at step 0.
    """

    def __init__(
        self,
        output_dir: Path,
        mesh: Mesh,
        keep_last: PositiveInt | None = None,
        keep_best: NonNegativeInt = 0,
        best_metric: str = "val_loss",
        best_mode: Mode = BY_METRIC,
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
        self.mirror = None
        if remote and self.ranks.is_first:
            storage = Remote(remote, remote_options or {}, "remote")
            if Path(storage.root).resolve() == output_dir and not storage.files.async_impl:
                raise OptionError("remote", "is the run's own folder. Name a place for its copy.")
            self.mirror = Mirror(storage, self.store, remote_retries, self.abandoned)
        self.restore_from, self.extent = restore_from, restore
        self.run_id: str | None = uuid.uuid4().hex
        self.finder = Finder(self.store, self.mirror, remote_options or {})
        is_at_its_step = restore_from and restore in AT_ITS_STEP
        self.own_step = own_step_named(restore_from or "", output_dir, remote) if is_at_its_step else None
        self.goes_back = self.has_stepped = False
        self.restored: Path | None = None
        self.started_from: str | None = None

    def restore(self, run: BaseRecipe) -> None:
        self._clear_incoming()
        try:
            with run.recipe.specs["checkpoint"].blamed():
                own, self.goes_back = self.ranks.from_first(partial(self._find_own, run))
                if own:
                    self.restored = own.path
                    self._resume(run, *own)
                elif self.restore_from:
                    found = self.ranks.from_first(partial(self.finder.elsewhere, self.restore_from))
                    start_from(run, *found, self.extent)
                    self.restored = found.path
                    # A URL may hold a secret, so only the recipe keeps that.
                    self.started_from = "" if "://" in self.restore_from else str(found.path.resolve())
        except BaseException:
            self._clear_incoming()
            raise

    def first_weights(self, run: BaseRecipe, started_from: str | None) -> AbstractContextManager[None]:
        assert self.restored
        source = None
        if started_from is not None and (named := started_from or self.restore_from):
            with suppress(OptionError):  # It is gone, and the caller will find that the recipe's weights are others.
                source = self.ranks.from_first(partial(self.finder.elsewhere, named)).path
        return first_weights_in(run, source, self.restored)

    def _clear_incoming(self) -> None:
        if self.ranks.is_first:
            self.finder.clear()

    def _find_own(self, run: BaseRecipe) -> tuple[Found | None, bool]:
        """Return the checkpoint to resume from, and whether that is a rollback."""
        newest = self.finder.newest()
        if not newest or self.own_step is None or has_gone_back(run, newest.path, self.own_step, self.extent):
            return newest, False
        return self.finder.earlier(self.own_step, newest), True

    def _resume(self, run: BaseRecipe, path: Path, place: object) -> None:
        is_reset = self.goes_back and self.extent == FRESH_OPTIMIZER
        changes = resume(run, path, place, is_reset)
        if self.restore_from and self.own_step is None:
            refuse_ignored_source(self.restore_from, changes, self.store.folder / path.name)
        for change in changes if self.finder.fetched else ():
            log.warning(f"{change}; the run goes on with that.")
        self.run_id = read_manifest(path).get("run_id")
        if self.goes_back:
            run.summary.setdefault("rollbacks", []).append(run.step)
            log.info(f"Going back to step {run.step}{', with a fresh optimizer,' if is_reset else ''} from {place}")
        else:
            self.store.set_aside(self.finder.damaged, path)
            log.info(f"Resuming from {place}")

    def on_start(self, run: BaseRecipe) -> None:
        is_fresh = not (self.finder.fetched or self.store.saved())
        keep_base_files(run, is_fresh)
        # The other ranks wait, or their diagnostics would drop lines that a rollback has yet to copy.
        self.ranks.from_first(partial(self._prepare_folder, run, is_fresh))

    def _prepare_folder(self, run: BaseRecipe, is_fresh: bool) -> None:
        self.store.clear_leftovers()
        if self.restore_from and is_fresh:  # They are those of an abandoned attempt.
            for path in logs_in(run.output_dir):
                path.unlink()
        self.finder.keep_fetched()
        self.finder.clear()
        if self.goes_back:
            if self.mirror:
                self.mirror.withdraw_after(run.step)
            set_aside_after(self.store, run.step)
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
        return self.store.ranked(self.score, run.summary)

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
    check_options = staticmethod(check_checkpoint_options)
