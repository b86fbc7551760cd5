"""Halves the micro-batches that memory has no room for."""

import gc
import logging
from collections.abc import Callable

from recipe_engine.errors import ABOUT_ONE_RANK
from recipe_engine.metrics import Metrics
from recipe_engine.out_of_memory import is_out_of_memory
from recipe_engine.protocols import Batch, Filler, Objective

log = logging.getLogger(__name__)


class Splitter:
    """It is safe only if the objective has `split(batch)`, and so says that a batch's loss is the sum of its parts'."""

    def __init__(self, objective: Objective | None) -> None:
        self.split: Callable[[Batch], list[Batch]] = getattr(objective, "split", lambda batch: [batch])
        self.has_warned = False

    def attempt(
        self, work: Callable[[list[Batch]], Metrics], batches: list[Batch]
    ) -> tuple[Metrics | None, list[Batch]]:
        """The work's result and the same batches, or None and smaller batches to try."""
        try:
            return work(batches), batches
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            smaller = [part for batch in batches for part in self._parts(batch)]
            if len(smaller) == len(batches):
                raise
        gc.collect()  # Only now, because the error held the failed pass's activations.
        if not self.has_warned:
            self.has_warned = True
            log.warning(
                "Memory ran out, so the work is done again in smaller micro-batches, as it will be each time. "
                "A lower step_scheduler.local_batch_size saves the failed attempts.",
                extra=ABOUT_ONE_RANK,
            )
        return None, smaller

    def _parts(self, batch: Batch) -> list[Batch]:
        return [batch] if isinstance(batch, Filler) else self.split(batch)
