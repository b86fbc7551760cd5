"""The one training loop. It knows no feature: each is a component that the recipe names."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from recipe_engine.assemble import Assembler
from recipe_engine.callbacks import Callbacks
from recipe_engine.config.spec import Recipe, split_of
from recipe_engine.mesh import Mesh
from recipe_engine.metric_names import EVALUATION
from recipe_engine.metrics import Metrics
from recipe_engine.pending_metrics import PendingMetrics
from recipe_engine.protocols import (
    Action,
    AsLoaded,
    Batch,
    Checkpointer,
    Evaluator,
    Executor,
    Loader,
    Logger,
    Objective,
    Rollouts,
    StepScheduler,
)
from recipe_engine.rng import Generators
from recipe_engine.run_folder import RunFolder


class BaseRecipe:
    """Builds a recipe's components and trains. Callbacks get it as `run`; the `recipe` slot names a subclass.

    Attributes:
        models: The further, frozen models, by name.
        batches: This rank's micro-batches of this step. Until `before_step` is over, they are as the loader gave them.
        validation: The results of this step's validation and evaluators, by split.
        summary: The contents of summary.json, to which components may add.
        started: When the building began, by `time.monotonic`.
        stop_signal: The signal that the run is stopping on.
        resume_overrides: What the command that resumes needs beyond the run's own recipe.
    """

    recipe: Recipe
    mesh: Mesh
    output_dir: Path
    tokenizer: Any
    processor: Any
    dataloader: Loader
    validation_dataloaders: dict[str, Loader]
    step_scheduler: StepScheduler
    model: torch.nn.Module
    models: dict[str, torch.nn.Module]
    objective: Objective
    optimizer: torch.optim.Optimizer
    lr_scheduler: torch.optim.lr_scheduler.LRScheduler
    executor: Executor
    checkpointer: Checkpointer | None
    loggers: list[Logger]
    stateful: dict[str, Any]
    batches: list[Batch]
    validation: dict[str, dict[str, Any]]
    summary: dict[str, Any]
    started: float
    evaluators: Mapping[str, Evaluator] = {}
    rollouts: Rollouts = AsLoaded()
    error: BaseException | None = None
    stop_signal: int | None = None
    resume_overrides: tuple[str, ...] = ()

    @property
    def step(self) -> int:
        """The step under way or last taken, from 1."""
        return self.step_scheduler.step

    def setup(self, parts: Assembler, folder: RunFolder) -> None:
        self.recipe, self.mesh, self.output_dir = parts.recipe, parts.mesh, folder.path
        self.started, self.summary, self.validation = monotonic(), folder.summary, {}
        self.generators = Generators(self.mesh.device)
        self.callbacks = Callbacks(self)
        self.metrics, self.backlog = Metrics(), PendingMetrics(self.mesh)

        # Data comes first: its errors need not wait for the model, and it gives the number of steps.
        self.generators.seed(self.recipe.seed)
        without_timeout = self.mesh.ranks.without_timeout
        self.tokenizer = without_timeout(parts.build_tokenizer)
        self.processor = parts.injected["processor"]
        datasets = without_timeout(parts.build_datasets)
        folder.check_data(datasets)
        self.dataloader, self.validation_dataloaders = without_timeout(lambda: parts.build_dataloaders(datasets))
        self.rollouts = parts.built.get("rollouts", self.rollouts)
        self.evaluators = without_timeout(lambda: parts.build_evaluators(datasets))
        self.step_scheduler = parts.build("step_scheduler", dataloader=self.dataloader)
        parts.injected["total_steps"] = self.step_scheduler.total_steps

        self.models = without_timeout(parts.build_models)
        self.model = parts.build_model()
        self.objective = parts.build("objective")
        self.optimizer = parts.build_optimizer()
        self.lr_scheduler = parts.build_lr_scheduler()
        self.executor = parts.build("executor", around_microbatch=self.callbacks.around_microbatch)
        self.checkpointer = parts.build("checkpoint")
        parts.build("clip_grad_norm")
        parts.build_group("callbacks")
        parts.build("non_finite")
        self.loggers = [folder, *parts.build_loggers()]
        self.callbacks.add(parts.callbacks())
        self.stateful = parts.stateful() | {"rng": self.generators, "summary": folder}

        # Seeded again, so that training's draws do not depend on what the building drew.
        self.generators.seed(self.mesh.own_seed(self.recipe.seed))
        if self.checkpointer:
            self.checkpointer.restore(self)

    def train(self) -> None:
        with self.callbacks.running():
            self.perform(self.step_scheduler.due())
            for batches in self.step_scheduler.steps(self.dataloader):
                self.batches = batches
                self.train_step(batches)
                self.backlog.add(self.step, self.step_scheduler.epoch, self.metrics)
                self.perform(self.step_scheduler.due())

    def train_step(self, batches: list[Batch]) -> None:
        self.callbacks.before_step()
        self.batches = list(self.rollouts.roll_out(self, batches, "training"))
        self.metrics.add(self.executor.forward_backward(self.batches))
        self.callbacks.after_backward()
        self.optimizer.step()
        self.metrics.record({"lr": self.optimizer.param_groups[0].get("lr")})
        self.lr_scheduler.step()
        self.optimizer.zero_grad()
        self.callbacks.after_step()

    def perform(self, actions: Iterable[Action]) -> None:
        for action in actions:
            {"log": self.log_steps, "validate": self.validate, "save": self.save}[action]()
        # The next step's clock starts here, so that it includes the wait for its data.
        self.metrics, self.validation = Metrics(), {}

    def log_steps(self) -> None:
        for step, values in self.backlog.settled():
            self.log("training", step, values)

    def validate(self) -> None:
        with self.generators.preserved():
            for slot, dataloader in self.validation_dataloaders.items():
                split, batches = split_of(slot), self.step_scheduler.validation_batches(slot, dataloader)
                metrics = self.executor.evaluate(self.rollouts.roll_out(self, batches, split))
                metrics.record(self.callbacks.measure_validation(split))
                self.validation[split] = metrics.as_validation()
                self.log(split, self.step, self.validation[split])
            for name, evaluator in self.evaluators.items():
                if values := dict(evaluator.evaluate(self)):
                    self.validation[EVALUATION + name] = values
                    self.log(EVALUATION + name, self.step, values)
            self.callbacks.after_validation()

    def save(self) -> None:
        if self.checkpointer:
            self.callbacks.before_save()
            self.checkpointer.save(self)

    def log(self, split: str, step: int, values: Mapping[str, Any]) -> None:
        for logger in self.loggers:
            logger.log(split, step, {"epoch": self.step_scheduler.epoch, **values})
