"""How many examples each step has, and where in the data they lie."""

import bisect
import math
from dataclasses import dataclass

from pydantic import PositiveInt

from recipe_components.schedule.skips import Skips
from recipe_engine import Span


@dataclass(frozen=True)
class Ramp:
    """Raises the batch size from `start` to the full one, by `increment` at even intervals over `samples` examples."""

    start: PositiveInt
    increment: PositiveInt
    samples: PositiveInt


class StepSizes:
    """No step reaches across the end of an epoch. Each batch is that of `repeats` steps in a row."""

    def __init__(
        self, epoch_length: int, full_size: int, ramp: Ramp | None, skips: Skips | None = None, repeats: int = 1
    ) -> None:
        self.epoch_length = epoch_length
        self.full_size = full_size
        self.ramp = ramp
        self.repeats = repeats
        self.skips = skips or Skips()
        # The examples that have been seen before the first step, and after each step of the ramp.
        self.ends = [0]
        while (size := self.size_after(seen := self.ends[-1])) < full_size:
            self.ends.append(seen + min(size, epoch_length - seen % epoch_length))

    def size_after(self, seen: int) -> int:
        if not self.ramp:
            return self.full_size
        rises = math.ceil((self.full_size - self.ramp.start) / self.ramp.increment)
        return min(self.ramp.start + self.ramp.increment * (seen * rises // self.ramp.samples), self.full_size)

    def batch_of(self, step: int) -> int:
        """Return the number, from 1, of a step's batch among all that the data has."""
        return self.skips.data_step(-(-step // self.repeats))

    def seen_by(self, step: int) -> int:
        """The examples of all steps up to this one, with those that were skipped."""
        return self._end_of(self.batch_of(step))

    def start_of(self, step: int) -> int:
        """The examples that come before this step's."""
        return self._end_of(self.batch_of(step) - 1)

    def skipped_at(self, step: int) -> int:
        return max(self.start_of(step) - self.seen_by(step - 1), 0)

    def trained_by(self, step: int) -> int:
        """The examples of all steps up to this one, without those that were skipped."""
        return self.seen_by(step) - sum(
            map(self.skipped_at, {own.start for own in self.skips.ranges if own.start <= step})
        )

    def _end_of(self, step: int) -> int:
        if step < len(self.ends):
            return self.ends[step]
        seen, steps = self.ends[-1], step - len(self.ends) + 1
        left = -seen % self.epoch_length
        if steps * self.full_size <= left:
            return seen + steps * self.full_size
        epochs, steps = divmod(steps - self._steps_in(left), self._steps_in(self.epoch_length))
        return seen + left + epochs * self.epoch_length + steps * self.full_size

    def span_of(self, step: int) -> Span:
        epochs, start = divmod(before := self.start_of(step), self.epoch_length)
        return Span(epochs + 1, start, start + self.seen_by(step) - before)

    def steps_for(self, examples: int) -> int:
        """Count the steps that begin within the data's first `examples`."""
        return bisect.bisect_left(range(1, examples * self.repeats + 1), examples, key=self.start_of)

    def steps_to_train_on(self, examples: int) -> int:
        return bisect.bisect_left(range(examples), examples, key=self.trained_by)

    def _steps_in(self, examples: int) -> int:
        return -(-examples // self.full_size)
