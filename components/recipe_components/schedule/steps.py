"""Which examples make each step, and what is due after it."""

import logging
import math
from collections.abc import Iterator, Mapping
from time import monotonic
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from recipe_components.schedule.auto_size import AutoSize
from recipe_components.schedule.intervals import Interval
from recipe_components.schedule.microbatches import by_examples, by_tokens, marked, shares_of
from recipe_components.schedule.run_length import total_steps
from recipe_components.schedule.skips import Skips
from recipe_components.schedule.step_options import FREE_ON_RESUME, check_step_options
from recipe_components.schedule.step_sizes import Ramp, StepSizes
from recipe_engine import BaseRecipe, Batch, Callback, Loader, Mesh, RecipeError, Span
from recipe_engine.declarations import LoaderInfo
from recipe_engine.mesh import DATA
from recipe_engine.protocols import Action

log = logging.getLogger(__name__)

DEFAULT_MINUTES = 30


class StepScheduler(Callback):
    """Cuts epochs into steps and steps into micro-batches. An epoch's short last step is kept.

    Under local steps, all that is due waits for the round's end, but for a checkpoint at a step that all ranks know.

    Args:
        global_batch_size: Examples per optimizer step, over all ranks.
        local_batch_size: Examples per forward pass on one rank. It changes memory and speed, not the mathematics.
            With `auto`, micro-batches are filled by tokens, up to what is fastest and fits the device or the budget.
        batch_size_ramp: `start`, `increment` and `samples`: the batch size begins at `start`, and rises at even
            intervals to finish at `global_batch_size` after that many examples.
        max_steps: The run's length, repeating the data as needed. With `num_epochs` too, the first reached ends it.
        num_epochs: The run's length in passes over the data. With no limit at all, one.
        max_tokens: The run's length in label tokens, rounded up to whole steps. It needs examples of one length.
        max_steps_this_run: Save and stop after this many steps of this process, leaving the schedule as it is.
        val_every_steps: Validation also runs before the first step and after the last.
        ckpt_every_steps: A checkpoint is also saved at the end and at a stop.
        ckpt_every_epochs: Save at the end of every so many epochs.
        ckpt_every_minutes: Save after the first step that ends this long after the last save. With no
            interval of any kind, 30, and such a checkpoint is kept only until there is a newer one.
        val_batch_size: Examples per forward pass in validation: one number, or one for each validation slot.
            By default, as in training.
        local_batch_tokens: The most tokens in a micro-batch under `local_batch_size: auto`, in place of its own choice.
        val_every_epochs: Validate at the end of every so many epochs.
        skip_steps: A range such as `1150-1220`, or a list of those. The data that these steps would get is left out,
            and the first of them takes what follows it. A range may be added on resume, if it lies ahead.
        updates_per_batch: Take this many steps in a row on each batch. With `rollouts`, they share one set of samples.
    """

    free_on_resume = FREE_ON_RESUME

    def __init__(
        self,
        dataloader: Loader,
        mesh: Mesh,
        global_batch_size: PositiveInt = 8,
        local_batch_size: PositiveInt | Literal["auto"] = "auto",
        batch_size_ramp: Ramp | None = None,
        max_steps: PositiveInt | None = None,
        num_epochs: PositiveInt | None = None,
        max_tokens: PositiveInt | None = None,
        max_steps_this_run: PositiveInt | None = None,
        val_every_steps: PositiveInt | None = None,
        ckpt_every_steps: PositiveInt | None = None,
        ckpt_every_epochs: PositiveInt | None = None,
        ckpt_every_minutes: PositiveFloat | None = None,
        val_batch_size: PositiveInt | dict[str, PositiveInt] | None = None,
        local_batch_tokens: PositiveInt | None = None,
        val_every_epochs: PositiveInt | None = None,
        skip_steps: str | list[str] | None = None,
        updates_per_batch: PositiveInt = 1,
    ) -> None:
        self.dataloader, self.num_examples = dataloader, len(dataloader)
        self.ranks, self.share, self.shares = mesh.ranks, mesh.index(*DATA), mesh.size(*DATA)
        if global_batch_size < self.shares:
            log.warning(
                f"step_scheduler.global_batch_size is {global_batch_size}, too few for {self.shares} ranks to share."
            )
        self.global_batch_size = global_batch_size
        self.auto = AutoSize(local_batch_tokens) if local_batch_size == "auto" else None
        size = 1 if local_batch_size == "auto" else local_batch_size
        self.local_batch_size = min(size, math.ceil(global_batch_size / self.shares))
        self.val_batch_size = val_batch_size
        self.max_steps_this_run, self.updates_per_batch = max_steps_this_run, updates_per_batch
        self.sizes = StepSizes(
            self.num_examples, global_batch_size, batch_size_ramp, Skips(skip_steps), updates_per_batch
        )
        self.total_steps = total_steps(dataloader, self.sizes, max_steps, num_epochs, max_tokens)
        self.val_every_steps, self.ckpt_every_steps = val_every_steps, ckpt_every_steps
        self.ckpt_every_epochs = ckpt_every_epochs
        self.validations = Interval("val", self.sizes, val_every_steps, val_every_epochs)
        self.saves = Interval("ckpt", self.sizes, ckpt_every_steps, ckpt_every_epochs)
        self.has_interval = bool(ckpt_every_steps or ckpt_every_epochs or ckpt_every_minutes)
        self.seconds_between_saves = 60 * (ckpt_every_minutes or (math.inf if self.has_interval else DEFAULT_MINUTES))
        self.is_overdue = self.is_save_a_precaution = False
        self.saved_at = monotonic()
        self.round_length = mesh.round_length or 1
        self.step = self.first_step = 0
        self.stop_reason: str | None = None
        self.requested: set[Action] = set()
        self.last_done: dict[Action, int] = {"log": 0, "validate": -1, "save": 0}

    @property
    def epoch(self) -> int:
        """The epoch of the current step, from 1."""
        return self.sizes.span_of(self.step).epoch if self.step else 0

    @property
    def batch_size(self) -> int:
        """The batch size of the current step, were the epoch not to end within it."""
        return self.sizes.size_after(self.sizes.start_of(max(self.step, 1)))

    def on_start(self, run: BaseRecipe) -> None:
        self.sizes.skips.announce(run)
        if self.auto:
            self.auto.choose(run, run.mesh, {})
            self.auto.report_lowering()

    def before_step(self, run: BaseRecipe) -> None:
        self.sizes.skips.note_step(run, self.sizes.skipped_at(self.step))
        if self.sizes.ramp:
            run.metrics.record({"schedule/global_batch_size": self.batch_size})

    def steps(self, dataloader: Loader) -> Iterator[list[Batch]]:
        remaining = range(self.step + 1, self.total_steps + 1)
        batches = dataloader.read(self.spans_ahead())
        for step in remaining:
            if self.stop_reason and self._do_ranks_meet:
                return
            micro_batches = list(marked(self._spans(step), batches))
            self.step = step
            if step - self.first_step == self.max_steps_this_run:
                self.stop(f"max_steps_this_run ({self.max_steps_this_run}) was reached")
            yield micro_batches

    def steps_ahead(self, dataloader: Loader) -> Iterator[list[Batch]]:
        """Yield what `steps` will, and stay at the current step."""
        batches = dataloader.read(self.spans_ahead())
        return (list(marked(self._spans(step), batches)) for step in range(self.step + 1, self.total_steps + 1))

    def spans_ahead(self) -> Iterator[Span]:
        """The micro-batches of all the steps after the current one."""
        return (span for step in range(self.step + 1, self.total_steps + 1) for span in self._spans(step))

    def cuts_ahead(self, shares: int) -> Iterator[list[Span]]:
        """Yield each rank's micro-batches of each step that is to come, were there so many ranks to share them."""
        for step in range(self.step + 1, self.total_steps + 1):
            span = self.sizes.span_of(step)
            yield from (self._cut(self.dataloader, span, share, shares) for share in range(shares))

    def most_microbatches(self, shares: int) -> int:
        """Return how many a rank has in the step with the most."""
        if not (self.auto and self.auto.tokens):
            return math.ceil(math.ceil(self.global_batch_size / shares) / self.local_batch_size)
        spans = map(self.sizes.span_of, range(self.step + 1, self.total_steps + 1))
        return max((len(self._cut(self.dataloader, span, 0, shares)) for span in spans), default=1)

    def validation_batches(self, slot: str, dataloader: Loader) -> Iterator[Batch]:
        spans = self.validation_spans(slot, dataloader)
        return marked(spans, dataloader.read(spans))

    def validation_spans(self, slot: str, dataloader: Loader) -> list[Span]:
        size = self.val_batch_size.get(slot) if isinstance(self.val_batch_size, dict) else self.val_batch_size
        return self._cut(dataloader, Span(1, 0, len(dataloader)), self.share, self.shares, size)

    def due(self) -> Iterator[Action]:
        """Each action is decided only after the one before it, which may have asked for a stop."""
        self.is_overdue = monotonic() - self.saved_at >= self.seconds_between_saves
        if not self._do_ranks_meet:
            return
        self._agree()
        for action in self.last_done:
            if action == "validate" and not self._ends_round:
                continue
            is_wanted = action in self.requested or self._is_scheduled(action)
            if self.last_done[action] != self.step and (is_wanted or (action == "save" and self.is_overdue)):
                self.last_done[action], self.is_save_a_precaution = self.step, not (is_wanted or self.has_interval)
                yield action
                self._agree()
                if action == "save":
                    self.saved_at = monotonic()
            self.requested.discard(action)

    def request(self, action: Action) -> None:
        """Validate or save after the current step."""
        self.requested.add(action)

    def stop(self, reason: str) -> None:
        """Save and end the run after the current step."""
        self.stop_reason = self.stop_reason or reason

    def skipped_by(self, step: int) -> list[str]:
        return self.sizes.skips.begun_by(step)

    def state_dict(self) -> dict[str, Any]:
        own = {"local_batch_tokens": self.auto.tokens if self.auto else None, "skipped": self.skipped_by(self.step)}
        return {"step": self.step, "last_validated": self.last_done["validate"], **own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.auto:  # The default of release 0.1.0 was one example at a time.
            self.auto.recorded = state.get("local_batch_tokens", 0)
        self.step = self.first_step = state["step"]
        self.sizes.skips.require_same_past(state.get("skipped", []), self.step)
        if self.step > self.total_steps:
            raise RecipeError(
                f"step_scheduler: the run is already at step {self.step}, past its new end at {self.total_steps}. "
                "Raise max_steps, max_tokens or num_epochs, or give another --output_dir."
            )
        self.last_done = {"log": self.step, "validate": state["last_validated"], "save": self.step}

    def _spans(self, step: int) -> list[Span]:
        return self._cut(self.dataloader, self.sizes.span_of(step), self.share, self.shares)

    def _cut(self, dataloader: Loader, span: Span, share: int, count: int, size: int | None = None) -> list[Span]:
        """Cut out the micro-batches of one of `count` shares."""
        shares, loader = shares_of(span, count), LoaderInfo(dataloader)
        if self.auto and self.auto.tokens and not size:
            lengths = None if loader.may_pad or not loader.lengths_in else loader.lengths_in(span)
            return by_tokens(shares, share, lengths, self.auto.tokens) if lengths else by_examples(shares, share, 1)
        return by_examples(shares, share, size or self.local_batch_size)

    def _agree(self) -> None:
        """What any rank has asked for holds for all."""
        own = self.stop_reason, self.requested, self.is_overdue
        for reason, requested, is_overdue in reversed(self.ranks.gather(own)):
            self.is_overdue |= is_overdue
            self.stop_reason = reason or self.stop_reason
            self.requested = self.requested | requested

    def _is_scheduled(self, action: Action) -> bool:
        if action == "log" or self.step in (0, self.total_steps) or (action == "save" and self.stop_reason):
            return True
        if action == "validate":  # At the end of the round in which its step lies.
            return self.validations.ends_within(max(self.step - self.round_length, 0) + 1, self.step)
        return self._is_step_to_save

    @property
    def _is_step_to_save(self) -> bool:
        return self.step > 0 and self.saves.ends_within(self.step, self.step)

    @property
    def _ends_round(self) -> bool:
        return self.step % self.round_length == 0 or self.step == self.total_steps

    @property
    def _do_ranks_meet(self) -> bool:
        is_first_or_last = self.step - self.first_step in (0, self.max_steps_this_run)
        return self._ends_round or is_first_or_last or self._is_step_to_save

    check_options = staticmethod(check_step_options)


def auto_size_of(run: BaseRecipe) -> AutoSize | None:
    return run.step_scheduler.auto if isinstance(run.step_scheduler, StepScheduler) else None
