"""Micro-batches through a pipeline's stages, by torch's schedules."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from recipe_components.execution.microbatch import Microbatch, prepare
from recipe_components.execution.sequential import SequentialExecutor
from recipe_components.parallel.stages import StageCall, Stages
from recipe_engine import Batch, Mesh, Metrics, Objective
from recipe_engine.abilities import HasSideLoss
from recipe_engine.rng import Generators

# Lengths are rounded up to this, so that most steps can use the schedule of the step before.
_TOKENS_ROUNDED_TO = 128
_VALIDATION_BATCHES_PER_RANK = 8


class PipelineExecutor(SequentialExecutor):
    """Every rank of a pipeline prepares every micro-batch itself, so only the states between blocks travel.

    torch fixes their shape, so they travel flat and padded to the step's longest. The padding is never computed on.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        mesh: Mesh,
        around_microbatch: Callable[[bool], AbstractContextManager[Any]],
        stages: Stages,
    ) -> None:
        super().__init__(model, objective, mesh, around_microbatch)
        self.stages = stages
        self.group = mesh.group("pp")
        self.schedule: Any = None
        self.form: tuple[int, int, bool] | None = None

    def _accumulate(self, factor: float, batches: list[Batch]) -> Metrics:
        # The passes of different micro-batches overlap, so a context can only go around all of them.
        with self.around_microbatch(True):
            return self._pass_through(batches, factor)

    def _scores(self, batches: Iterable[Batch]) -> Iterator[Metrics]:
        remaining = iter(batches)
        while several := list(itertools.islice(remaining, _VALIDATION_BATCHES_PER_RANK * self.mesh.size("pp"))):
            metrics = self._pass_through(several, 1.0)
            metrics.count = self._count(several)
            yield metrics

    def _pass_through(self, batches: list[Batch], factor: float) -> Metrics:
        self.prepared, self.factor, self.metrics = self._prepared_alike(batches), factor, Metrics()
        tokens = max(item.inputs["input_ids"].numel() for item in self.prepared)
        self.size = math.ceil(tokens / _TOKENS_ROUNDED_TO) * _TOKENS_ROUNDED_TO * self.stages.width
        # The schedules need some numbers of micro-batches. Those that are added are empty, and cost no work.
        count = max(len(batches), self.mesh.size("pp"))
        while len(self.stages.own) > 1 and count % (count // self.mesh.size("pp")):
            count += 1
        if self.form != (form := (count, self.size, torch.is_grad_enabled())):
            self.form, self.schedule = form, self._new_schedule(count)
        nothing = torch.zeros(count, device=self.mesh.device)
        is_last = self.stages.count - 1 in self.stages.own
        self.schedule.step(
            *[nothing] * (0 in self.stages.own),
            target=nothing if is_last else None,
            return_outputs=False,
            number=torch.arange(count),
        )
        self.prepared = []
        return self.metrics

    def _prepared_alike(self, batches: list[Batch]) -> list[Microbatch]:
        """An objective may draw at random as it prepares, and the last stage must score what the first has seen."""
        seeds = self.mesh.ranks.gather(int(torch.randint(2**62, ())))
        (line,) = (line for line in self.mesh.lines("pp", "cp", "tp") if self.mesh.ranks.rank in line)
        generators = Generators(self.mesh.device)
        with generators.preserved():
            generators.seed(seeds[line[0]])
            return [prepare(self.objective, batch, self.mesh.device) for batch in batches]

    def _new_schedule(self, count: int) -> Any:
        is_training, device, total = torch.is_grad_enabled(), self.mesh.device, self.stages.count
        sizes = [1, *[self.size] * (total - 1), 1]
        forms = [
            torch.empty(size, device="meta", requires_grad=is_training and at > 0) for at, size in enumerate(sizes)
        ]
        stages: list[Any] = [
            PipelineStage(_Runner(self, at), at, total, device, forms[at], forms[at + 1], group=self.group)
            for at in self.stages.own
        ]
        # With scale_grads, torch would divide by the number of micro-batches.
        options: dict[str, Any] = {"loss_fn": _own_loss if is_training else None, "scale_grads": False}
        if len(stages) > 1:
            return ScheduleInterleaved1F1B(stages, count, **options)
        return Schedule1F1B(stages[0], count, **options)

    def run_stage(self, index: int, received: Tensor, number: int) -> Tensor:
        """Run a stage, and return the states to send on, or from the last stage the weighted loss."""
        is_last = index == self.stages.count - 1
        if number >= len(self.prepared):
            result = (received[:1] * 0).expand(1 if is_last else self.size).clone()
        else:
            item = self.prepared[number]
            with self.mesh.autocast():
                output = self.model(**item.inputs, stage_call=StageCall(index, received if index else None))
                result = self._loss(output, item)[None] if is_last else self._sent_on(output, item)
        # Frozen or empty stages have nothing to differentiate, but the schedule asks all the same.
        return result.requires_grad_() if torch.is_grad_enabled() and not result.requires_grad else result

    def _loss(self, output: Any, item: Microbatch) -> Tensor:
        return item.tallied(*item.loss(self.objective, output), self.metrics).float() * self.factor

    def _sent_on(self, states: Tensor, item: Microbatch) -> Tensor:
        flat = F.pad(states.float().flatten(), (0, self.size - states.numel()))
        if not isinstance(self.objective, HasSideLoss):
            return flat
        side, sums = self.objective.side_loss(item.target)
        loss = item.tallied(side, sums, self.metrics) * self.factor
        return _CarriesLoss.apply(flat, loss) if loss.requires_grad else flat


class _Runner(nn.Module):
    def __init__(self, executor: PipelineExecutor, index: int) -> None:
        super().__init__()
        self.executor, self.index = executor, index

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        return self.executor.run_stage(self.index, received, int(number))


def _own_loss(output: Tensor, target: Tensor) -> Tensor:
    return output.sum()


class _CarriesLoss(torch.autograd.Function):
    """The backward pass of the states also starts that of a loss which this stage has made."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, loss: Tensor) -> Tensor:
        return states.view_as(states)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones(())
