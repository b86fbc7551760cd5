"""Where a step's time goes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd import DeviceType

from recipe_components.diagnostics.base import Diagnostic
from recipe_engine import BaseRecipe


class StepTimes(Diagnostic):
    """Each rank's seconds for the data, the passes, the gradients' sum and clipping, and the optimizer.

    Those four make up the step. The time in collectives and that spent waiting for swap lie within them. On a GPU, the
    step waits for the device between the four. On several ranks it runs under torch's profiler, which sees the
    collectives; if a `Trace` has that, their time is null.
    """

    name = "times"
    watches_groups = True

    def begin(self, run: BaseRecipe) -> None:
        self.marks = {"data_s": self.clock()}
        self.profiler: Any = None

    @contextmanager
    def watching(self, run: BaseRecipe) -> Iterator[None]:
        if self.mesh.ranks.count > 1 and not torch.autograd.profiler._is_profiler_enabled:
            device = "cuda" if self.mesh.device.type == "cuda" else None
            self.profiler = self.during_step.enter_context(
                torch.autograd.profiler.profile(use_device=device, use_kineto=True)
            )
        yield
        self.marks["forward_backward_s"] = self.clock()

    def inspect_gradients(self, run: BaseRecipe) -> None:
        self.marks["gradients_s"] = self.clock()

    def metrics(self, run: BaseRecipe) -> dict[str, Any]:
        marks = self.marks | {"optimizer_s": self.clock()}
        times = [run.metrics.started, *marks.values()]
        metrics: dict[str, Any] = {name: times[place + 1] - times[place] for place, name in enumerate(marks)}
        self.during_step.close()
        in_collectives = _seconds_in_collectives(self.profiler) if self.profiler else None
        metrics["communication_s"] = in_collectives if self.mesh.ranks.count > 1 else 0.0
        self.profiler = None
        return metrics | {"swap_s": run.metrics.values.get("swap/stall_s", 0.0), "step_s": times[-1] - times[0]}


def _seconds_in_collectives(profiler: Any) -> float:
    """Return the time in which at least one collective was under way, including the wait for a slower rank."""
    spans = sorted(
        (event.start_ns(), event.end_ns())
        for event in profiler.kineto_results.events()
        if event.name().startswith("nccl" if event.device_type() == DeviceType.CUDA else "gloo:")
    )
    total = reached = 0
    for start, end in spans:
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total / 1e9
