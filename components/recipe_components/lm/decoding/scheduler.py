"""Decides which rows are decoded when, and in which kind of batch."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from recipe_components.lm.decoding import static
from recipe_components.lm.decoding.calling import CachedModel
from recipe_components.lm.decoding.rows import Row
from recipe_components.lm.decoding.sampling import Sampler
from recipe_components.models.info import ModelInfo
from recipe_engine.errors import is_out_of_memory

if TYPE_CHECKING:
    from recipe_components.lm.decoding.admission import Admission

log = logging.getLogger(__name__)

# Even at a batch size of one, it takes a few rows to see what prefix they share.
_FEWEST_AHEAD = 8
_MOST_MEDIA_BYTES_AHEAD = 2**29


class Scheduler:
    """Takes rows in their order, and reads about one batch ahead.

    Args:
        generating: Gives the context for the model's calls. The caller's own code never runs inside it.
        are_ranks_alike: Ranks that share the model have the same rows. If not, only static batches keep them in step.
    """

    def __init__(
        self, sampler: Sampler, generating: Callable[[], AbstractContextManager[Any]], are_ranks_alike: bool = True
    ) -> None:
        self.sampler, self.generating, self.model, self.mesh = sampler, generating, sampler.model, sampler.mesh
        self.may_join = are_ranks_alike and bool(ModelInfo(self.model).generation_config)
        self.may_pad, self.most_rows = True, sampler.settings.batch_size
        self.admission: Admission | None = None
        self.waiting: list[Row] = []
        self.in_flight: list[Row] = []
        self.rows_read = 0
        self.refusal: Exception | None = None

    def finished_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield each row as it is finished. An error from `rows` is raised once all the rows before it are."""
        source = iter(rows)
        try:
            while self._read_ahead(source) or self.in_flight:
                with self.generating():
                    finished = self._advance_within_memory()
                yield from finished
        finally:
            self.admission = None
        if self.refusal:
            raise self.refusal

    def _read_ahead(self, source: Iterator[Row]) -> bool:
        while not self.refusal and len(self.waiting) < max(self.most_rows, _FEWEST_AHEAD):
            if len(self.waiting) > 1 and sum(row.media_bytes for row in self.waiting) > _MOST_MEDIA_BYTES_AHEAD:
                break
            try:
                self.waiting.append(next(source))
                self.rows_read += 1
            except StopIteration:
                break
            except Exception as error:
                self.refusal = error
        return bool(self.waiting)

    def _open_batch(self) -> "Admission | None":
        """Return the continuous batch, if there can be one. A single row would gain nothing that repays the trial."""
        if self.admission is None and self.may_join and self.rows_read > 1:
            from recipe_components.lm.decoding.admission import Admission
            from recipe_components.lm.decoding.suitability import examine

            finding = examine(model := CachedModel(self.model, self.mesh))
            self.may_join, self.may_pad = not finding.objection, finding.may_pad
            self.admission = Admission(model, finding, self.most_rows) if self.may_join else None
        return self.admission

    def _advance_within_memory(self) -> list[Row]:
        try:
            return self._advance()
        except (MemoryError, RuntimeError) as error:
            # The other ranks would go on, in the middle of a pass.
            if not is_out_of_memory(error) or len(self.in_flight) < 2 or self.mesh.splits_model:
                raise
        self.most_rows = len(self.in_flight) // 2
        log.warning(f"generation: memory ran out with {len(self.in_flight)} rows. It goes on with {self.most_rows}.")
        self.waiting, self.in_flight = sorted(self.in_flight + self.waiting, key=lambda row: row.number), []
        self.admission = None
        return []

    def _advance(self) -> list[Row]:
        """Go on until a row is finished, or until more rows must be read."""
        admission = self._open_batch()
        is_next_static = bool(self.waiting) and not (admission and admission.suits(self.waiting[0]))
        if is_next_static and not self.in_flight:
            first, *others = (row for row in self.waiting if not (admission and admission.suits(row)))
            rows = [first, *static.companions(self.model, first, others, self.may_pad)][: self.most_rows]
            static.finish(self._started(rows), self.sampler)
            return self._ended(rows)
        assert admission
        batch = admission.batch
        if not is_next_static and (rows := admission.next_rows(self.waiting)):
            batch.admit(self._started(rows), self.waiting)
            if not self.waiting and len(self.in_flight) < self.most_rows:
                return []
        while not (finished := [row for row in batch.rows if row.is_finished]):
            tokens = self.sampler.choose(batch.rows, batch.next_logits())
            self.sampler.extend(batch.rows, self.sampler.agreed(tokens))
        for row in finished:
            batch.release(row)
        return self._ended(sorted(finished, key=lambda row: row.number))

    def _started(self, rows: Sequence[Row]) -> Sequence[Row]:
        self.in_flight += rows
        self.waiting = [row for row in self.waiting if row not in rows]
        for row in rows:
            self.sampler.start(row)
        return rows

    def _ended(self, rows: list[Row]) -> list[Row]:
        self.in_flight = [row for row in self.in_flight if row not in rows]
        return rows
