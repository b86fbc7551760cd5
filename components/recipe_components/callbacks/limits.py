"""Stopping well before the job's time or the machine's memory runs out."""

from time import monotonic
from typing import Annotated

import psutil
from pydantic import ByteSize, Field, PositiveFloat

from recipe_components.models.device_memory import cgroup_memory
from recipe_engine import BaseRecipe, Callback


class TimeLimit(Callback):
    """Save and stop when one more step or round, as slow as the slowest so far, would end after the limit.

    Args:
        minutes: From the start of this process's loading. Leave time after it for the last save.
    """

    def __init__(self, minutes: PositiveFloat) -> None:
        self.minutes = minutes
        self.slowest = 0.0

    def on_start(self, run: BaseRecipe) -> None:
        self.last = monotonic()

    def after_step(self, run: BaseRecipe) -> None:
        if run.step % (run.mesh.round_length or 1):
            return
        now = monotonic()
        self.slowest, self.last = max(self.slowest, now - self.last), now
        if now + self.slowest > run.started + 60 * self.minutes:
            run.step_scheduler.stop(f"the time limit of {self.minutes:g} minutes is near")


class MemoryLimit(Callback):
    """Save and stop when the host's memory runs low, before the system kills the process.

    Args:
        max_percent: Of the machine's memory, or of the limit of the container or the job if that is fuller.
        max_process: A limit on this process's own resident memory, such as `20GiB`.
    """

    def __init__(
        self, max_percent: Annotated[float, Field(ge=1, le=100)] = 90, max_process: ByteSize | None = None
    ) -> None:
        self.max_percent = max_percent
        self.max_process = max_process

    def after_step(self, run: BaseRecipe) -> None:
        if (
            percent := max([psutil.virtual_memory().percent, *(100 * used / most for used, most in cgroup_memory())])
        ) > self.max_percent:
            run.step_scheduler.stop(f"host memory is {percent:.0f}% full, and the limit is {self.max_percent:g}%")
        if self.max_process and (used := ByteSize(psutil.Process().memory_info().rss)) > self.max_process:
            limit = self.max_process.human_readable()
            run.step_scheduler.stop(f"the process holds {used.human_readable()} of memory, and the limit is {limit}")
