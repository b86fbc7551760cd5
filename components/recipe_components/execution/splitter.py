"""Halves the micro-batches that memory has no room for."""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar

from recipe_engine import Batch, Filler, Objective
from recipe_engine.abilities import SplitsBatches
from recipe_engine.errors import ABOUT_ONE_RANK
from recipe_engine.out_of_memory import is_out_of_memory

log = logging.getLogger(__name__)

T = TypeVar("T")


class Splitter:
    """Splits batches only for an objective that says how."""

    def __init__(self, objective: Objective | None) -> None:
        self.objective = objective if isinstance(objective, SplitsBatches) else None
        self.has_warned = False

    def attempt(
        self, work: Callable[[list[Batch]], T], batches: list[Batch], lighten: Callable[[], bool] = lambda: False
    ) -> tuple[T | None, list[Batch]]:
        """Return the work's result and the same batches, or None and the batches to try next.

        Args:
            lighten: Makes the work need less memory with no batch split, and tells whether it could.
        """
        try:
            return work(batches), batches
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            is_lighter = lighten()
            smaller = batches if is_lighter else [part for batch in batches for part in self._parts(batch)]
            if len(smaller) == len(batches) and not is_lighter:
                raise
        gc.collect()  # Only now, because the error held the failed pass's activations.
        if not (self.has_warned or is_lighter):
            self.has_warned = True
            log.warning(
                "Memory ran out, so the work is done again in smaller micro-batches, as it will be each time. "
                "A lower step_scheduler.local_batch_size saves the failed attempts.",
                extra=ABOUT_ONE_RANK,
            )
        return None, smaller

    def _parts(self, batch: Batch) -> list[Batch]:
        return [batch] if self.objective is None or isinstance(batch, Filler) else self.objective.split(batch)
