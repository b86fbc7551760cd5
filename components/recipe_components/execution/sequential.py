"""Gradient accumulation: micro-batches one after another."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from recipe_components.execution.loss_scale import LossScale
from recipe_components.execution.microbatch import prepare
from recipe_components.execution.splitter import Splitter
from recipe_components.models.rewind import Rewind
from recipe_engine import Batch, Filler, Mesh, Metrics, Objective, RecipeError
from recipe_engine.abilities import DerivesMetrics
from recipe_engine.ranks import Ranks
from recipe_engine.rng import Generators


class SequentialExecutor:
    """Accumulates the gradient of a step's summed loss over the step's whole count. Scales the loss under fp16.

    Args:
        split_on_out_of_memory: Take a step that runs out of memory again in smaller micro-batches. As with another
            `local_batch_size`, that step then sums in another order and draws other dropout masks.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        mesh: Mesh,
        around_microbatch: Callable[[bool], AbstractContextManager[Any]],
        split_on_out_of_memory: bool = True,
    ) -> None:
        self.model = model
        self.objective = objective
        self.mesh = mesh
        self.around_microbatch = around_microbatch
        self.loss_scale = LossScale() if mesh.dtype is torch.float16 else None
        self.rewind = Rewind(model)
        # The other ranks of a split model would be left waiting in the pass that failed here.
        self.splitter = Splitter(objective if split_on_out_of_memory and not mesh.splits_model else None)

    def forward_backward(self, batches: list[Batch]) -> Metrics:
        ranks = self.mesh.step_ranks
        if not (count := self._of_all(ranks, Metrics(self._count(batches))).count):
            if ranks.count < self.mesh.ranks.count:  # An epoch's short last step may leave this rank out.
                return Metrics(sums={"loss": 0.0})
            raise RecipeError("dataset: a whole step has nothing to learn from. Leave out examples with no label.")
        generators = Generators(self.mesh.device)
        before = generators.state_dict()
        self.rewind.mark()
        # A step that overflows, or runs out of memory, is taken again, so that no example is skipped.
        while True:
            factor = (self.loss_scale.value if self.loss_scale else 1.0) / count
            own, batches = self.splitter.attempt(partial(self._accumulate, factor), batches)
            if own and self._is_in_range(metrics := replace(self._of_all(ranks, own), count=count)):
                return metrics
            self.rewind.to_mark()
            generators.load_state_dict(before)

    def _is_in_range(self, metrics: Metrics) -> bool:
        if self.loss_scale is None:
            return True
        metrics.record({"fp16/loss_scale": self.loss_scale.value})
        return self.loss_scale.unscale(self.model.parameters(), metrics.sums["loss"], self.mesh.step_ranks)

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        metrics = Metrics()
        for own in self._scores(batches):
            metrics.add(own)
        for module, mode in modes.items():
            module.training = mode
        if not (metrics := self._of_all(self.mesh.ranks, metrics)).count:
            raise RecipeError("A validation set has nothing to score: every one of its labels is masked.")
        if isinstance(self.objective, DerivesMetrics):
            metrics.record(self.objective.from_means(metrics.read()))
        return metrics

    def _scores(self, batches: Iterable[Batch]) -> Iterator[Metrics]:
        for batch in batches:
            own, parts = None, [batch]
            while own is None:
                own, parts = self.splitter.attempt(self._score, parts)
            yield own

    def _score(self, batches: list[Batch]) -> Metrics:
        metrics = Metrics(self._count(batches))
        for batch in batches:
            self._forward(batch, metrics)
        return metrics

    def _accumulate(self, factor: float, batches: list[Batch]) -> Metrics:
        metrics = Metrics()
        for position, batch in enumerate(batches, 1):
            with self.around_microbatch(position == len(batches)):
                (self._forward(batch, metrics) * factor).backward()
        return metrics

    def _forward(self, batch: Batch, metrics: Metrics) -> Tensor:
        item = prepare(self.objective, batch, self.mesh.device)
        with self.mesh.autocast():
            return item.tallied(*item.loss(self.objective, self.model(**item.inputs)), metrics)

    def _count(self, batches: list[Batch]) -> int:
        return sum(self.objective.count(batch) for batch in batches if not isinstance(batch, Filler))

    def _of_all(self, ranks: Ranks, own: Metrics) -> Metrics:
        """Ranks with the same examples have the same count, and a part each of the sums unless tensor-parallel."""
        mesh = self.mesh
        if ranks.count == 1:
            return own
        sums = {} if mesh.index("tp") else tree_map_only(Tensor, Tensor.cpu, own.sums)
        total = Metrics()
        for part in ranks.gather(Metrics(0 if mesh.index("pp", "cp", "tp") else own.count, sums)):
            total.add(part)
        return total

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.loss_scale) if self.loss_scale else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.loss_scale:
            self.loss_scale = LossScale(**state)
