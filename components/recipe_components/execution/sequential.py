"""Micro-batches one after another, on one device."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from recipe_components.execution.loss_scale import LossScale
from recipe_engine.errors import RecipeError
from recipe_engine.mesh import Mesh, sent_to
from recipe_engine.metrics import Metrics
from recipe_engine.protocols import Batch, Objective
from recipe_engine.rng import Generators


class SequentialExecutor:
    """Accumulates the gradient of a step's summed loss over the step's whole count. Scales the loss under fp16."""

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        mesh: Mesh,
        around_microbatch: Callable[[bool], AbstractContextManager[Any]],
    ) -> None:
        self.model = model
        self.objective = objective
        self.mesh = mesh
        self.around_microbatch = around_microbatch
        self.loss_scale = LossScale() if mesh.dtype is torch.float16 else None

    def forward_backward(self, batches: list[Batch]) -> Metrics:
        if self.loss_scale is None:
            return self._accumulate(batches, 1.0)
        generators = Generators(self.mesh.device)
        before = generators.state_dict()
        # A step that overflows is taken again at a lower scale, so that no example is skipped.
        while True:
            metrics = self._accumulate(batches, self.loss_scale.value)
            metrics.record({"fp16/loss_scale": self.loss_scale.value})
            if self.loss_scale.unscale(self.model.parameters(), metrics.sums["loss"]):
                return metrics
            self.model.zero_grad()
            generators.load_state_dict(before)

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        metrics = Metrics()
        for batch in batches:
            metrics.count += self.objective.count(batch)
            self._forward(batch, metrics)
        for module, mode in modes.items():
            module.training = mode
        if not metrics.count:
            raise RecipeError("A validation set has nothing to score: every one of its labels is masked.")
        return metrics

    def _accumulate(self, batches: list[Batch], scale: float) -> Metrics:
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
        return dict(vars(self.loss_scale)) if self.loss_scale else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.loss_scale:
            self.loss_scale = LossScale(**state)
