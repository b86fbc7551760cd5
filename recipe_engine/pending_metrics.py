"""The metrics of steps that are taken and not yet logged. Only under local steps is there ever more than one."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

from recipe_engine.mesh import Mesh
from recipe_engine.metrics import Metrics


class _Entry(NamedTuple):
    step: int
    seconds: float
    metrics: Metrics


class PendingMetrics:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.entries: list[_Entry] = []

    def add(self, step: int, epoch: int, metrics: Metrics) -> None:
        # Before the clock is read, because it may wait. An update still queued on a GPU counts with the next step.
        plain = metrics.plain()
        plain.record({"epoch": epoch})
        self.entries.append(_Entry(step, perf_counter() - metrics.started, plain))

    def settled(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each waiting step with the metrics of all ranks."""
        own, self.entries = self.entries, []
        is_apart = self.mesh.round_length is not None
        peaks, everyones = zip(*self.mesh.ranks.gather((self.mesh.peak_memory_gib(), own * is_apart)), strict=True)
        for entries in zip(*everyones if is_apart else [own], strict=True):
            total = Metrics()
            for entry in entries:
                total.add(entry.metrics)
            total.record(_joined([entry.metrics.values for entry in entries]))
            values = total.read()
            tokens, seconds = values.pop("num_tokens", total.count), max(entry.seconds for entry in entries)
            yield entries[0].step, values | {"num_tokens_per_step": tokens, "tps": tokens / seconds, "mem": max(peaks)}


def _joined(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Join the ranks' values: the mean of a number on which they differ, and the lowest rank's of anything else."""
    joined = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        first, *others = items = [part[name] for part in parts if name in part]
        is_number = all(isinstance(item, int | float) for item in items)
        joined[name] = fmean(items) if is_number and any(item != first for item in others) else first
    return joined
