"""Micro-batches one after another, on one device."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from recipe_components.execution.loss_scale import LossScale
from recipe_components.execution.splitter import Splitter
from recipe_components.models.rewind import Rewind
from recipe_engine.errors import RecipeError
from recipe_engine.mesh import Mesh, sent_to
from recipe_engine.metrics import Metrics
from recipe_engine.protocols import Batch, Objective
from recipe_engine.rng import Generators


class SequentialExecutor:
    """Accumulates the gradient of a step's summed loss over the step's whole count. Scales the loss under fp16.

    Args:
        split_on_out_of_memory: Take a step that runs out of memory again in smaller micro-batches. As with another
            `local_batch_size`, that step then sums in another order and draws other dropout masks.
    """

    free_on_resume = ("split_on_out_of_memory",)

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
        self.splitter = Splitter(objective if split_on_out_of_memory else None)

    def forward_backward(self, batches: list[Batch]) -> Metrics:
        generators = Generators(self.mesh.device)
        before = generators.state_dict()
        self.rewind.mark()
        # A step that overflows, or runs out of memory, is taken again, so that no example is skipped.
        while True:
            metrics, batches = self.splitter.attempt(self._accumulate, batches)
            if metrics and self._is_in_range(metrics):
                return metrics
            self.rewind.to_mark()
            generators.load_state_dict(before)

    def _is_in_range(self, metrics: Metrics) -> bool:
        if self.loss_scale is None:
            return True
        metrics.record({"fp16/loss_scale": self.loss_scale.value})
        return self.loss_scale.unscale(self.model.parameters(), metrics.sums["loss"])

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        metrics = Metrics()
        for batch in batches:
            own, parts = None, [batch]
            while own is None:
                own, parts = self.splitter.attempt(self._score, parts)
            metrics.add(own)
        for module, mode in modes.items():
            module.training = mode
        if not metrics.count:
            raise RecipeError("A validation set has nothing to score: every one of its labels is masked.")
        return metrics

    def _score(self, batches: list[Batch]) -> Metrics:
        metrics = Metrics(count=sum(map(self.objective.count, batches)))
        for batch in batches:
            self._forward(batch, metrics)
        return metrics

    def _accumulate(self, batches: list[Batch]) -> Metrics:
        scale = self.loss_scale.value if self.loss_scale else 1.0
        metrics = Metrics(count=sum(map(self.objective.count, batches)))
        if not metrics.count:
            raise RecipeError("dataset: a whole step has nothing to learn from. Leave out examples with no label.")
        for position, batch in enumerate(batches, 1):
            with self.around_microbatch(position == len(batches)):
                (self._forward(batch, metrics) * scale / metrics.count).backward()
        return metrics

    def _forward(self, batch: Batch, metrics: Metrics) -> Tensor:
        prepared = self.objective.prepare(batch)
        inputs, target = tree_map_only(Tensor, lambda tensor: sent_to(tensor, self.mesh.device), prepared)
        with self.mesh.autocast():
            loss, sums = self.objective.loss(self.model(**inputs), target)
        metrics.add(Metrics(sums=tree_map_only(Tensor, Tensor.detach, {"loss": loss, **sums})))
        return loss

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.loss_scale) if self.loss_scale else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.loss_scale:
            self.loss_scale = LossScale(**state)
