"""What the engine asks of components. Models, optimizers, LR schedulers and datasets keep torch's own interfaces."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, IntEnum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

if TYPE_CHECKING:
    from torch import Tensor, nn

    from recipe_engine.metrics import Metrics
    from recipe_engine.recipe import BaseRecipe

# The length of a stream, and of its loader.
ENDLESS = sys.maxsize

Batch = Any
Action = Literal["log", "validate", "save"]


class Objective(Protocol):
    """What is minimised."""

    def count(self, batch: Batch) -> int:
        """Count the tokens or samples that the loss sums over, before the forward pass."""

    def prepare(self, batch: Batch) -> tuple[dict[str, Any], Any]:
        """Return the model's keyword arguments and the target. The executor moves both to the device."""

    def loss(self, output: Any, target: Any) -> tuple[Tensor, dict[str, Any]]:
        """Return the summed loss, and named sums to log: as totals if named `num_...`, else divided by the count.

        A sum named `loss` is logged in the place of the one that is minimised.
        """


class Executor(Protocol):
    """Passes micro-batches through the model, with gradient accumulation."""

    def forward_backward(self, batches: list[Batch]) -> Metrics:
        """Leave this rank's part of the gradient of the step's mean loss. The metrics are those of all ranks."""

    def evaluate(self, batches: Iterable[Batch]) -> Metrics: ...


class Stage(IntEnum):
    """The order in which transforms are applied."""

    QUANTIZE = 1
    ADAPT = 2
    SPLIT = 3
    PARTITION = 4
    RECOMPUTE = 5
    COMPILE = 6
    PLACE = 7


class Purpose(Enum):
    """What a model is built for. A transform's `purposes` say for which of these it is applied."""

    TRAIN = "train"
    INFER = "infer"
    EXPORT = "export"
    MEASURE = "measure"


class Transform(Protocol):
    """A change to the model. It may be a `Callback` too. `TransformInfo` lists what else it can declare."""

    stage: Stage

    def apply(self, model: nn.Module) -> nn.Module:
        """Change the structure. The weights may still be on the meta device."""

    def after_load(self, model: nn.Module) -> None:
        """Set values, now that the weights are there."""
        return None


class Callback:
    """Hooks into the loop. Transforms are called by stage, and the rest in the order in which they are built.

    `callbacks.GRADIENT_ORDER` gives the order of `after_backward`.
    """

    def on_start(self, run: BaseRecipe) -> None:
        """Everything is built, and restored if the run resumes."""

    def before_step(self, run: BaseRecipe) -> None:
        """`run.step` already names the step that is about to be taken."""

    def around_microbatch(self, run: BaseRecipe, is_last: bool) -> AbstractContextManager[Any]:
        """Return a context around one training micro-batch's forward and backward pass."""
        return nullcontext()

    def after_backward(self, run: BaseRecipe) -> None:
        """The step's gradients are complete, and the optimizer has not used them yet. They may not be finite."""

    def after_step(self, run: BaseRecipe) -> None:
        """The weights are updated, and the step is not logged yet."""

    def measure_validation(self, run: BaseRecipe, split: str) -> Mapping[str, Any]:
        """Return further metrics for a validation set. They are logged, and can pick the best step or stop a run."""
        return {}

    def after_validation(self, run: BaseRecipe) -> None:
        """`run.validation` has this step's results, and the step is not saved yet."""

    def before_save(self, run: BaseRecipe) -> None:
        """A checkpoint is about to be written."""

    def on_close(self, run: BaseRecipe) -> None:
        """The run ends, by `run.error` if that is not None."""


class Evaluator(Protocol):
    """Measures the model whenever validation is due. It may be a `Callback` too."""

    def evaluate(self, run: BaseRecipe) -> Mapping[str, Any]:
        """Return metrics that are the same on every rank. They are logged, and can pick the best step or stop a run."""


class Logger(Protocol):
    def log(self, split: str, step: int, values: Mapping[str, Any]) -> None:
        """Record the values of "training", "validation", "validation_<name>" or "evaluation_<name>"."""


@runtime_checkable
class Stateful(Protocol):
    """Anything built from the recipe that has these methods is checkpointed under its recipe path."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@runtime_checkable
class DeferredModel(Protocol):
    """A model on the meta device, whose weights are read only once the transforms have placed them."""

    module: nn.Module
    weights: Any

    def load(self, model: nn.Module) -> None:
        """Fill every tensor of the transformed model that is still on meta."""


class Span(NamedTuple):
    """The examples of one micro-batch, as positions in the order of an epoch (from 1)."""

    epoch: int
    start: int
    stop: int


class Filler(NamedTuple):
    """A micro-batch that counts for nothing. A rank that is short of examples passes it to keep in step."""

    batch: Batch


class Loader(Protocol):
    def __len__(self) -> int:
        """Return the number of examples, or of packs, in one epoch."""

    def read(self, spans: Iterable[Span]) -> Iterator[Batch]:
        """Yield one micro-batch for each span, whose examples depend on the seed and the span alone."""


class Rollouts(Protocol):
    """Makes what a step trains on out of what the loader gives, with the model as it is. It may be a `Callback` too."""

    def roll_out(self, run: BaseRecipe, batches: Iterable[Batch], split: str) -> Iterable[Batch]:
        """Return this rank's micro-batches for the executor, in "training" or for a whole validation set.

        Ranks that share a model must return equally many, for which each `Filler` stays one.
        """


class AsLoaded:
    """Stands in for `rollouts` where a recipe has none."""

    def roll_out(self, run: BaseRecipe, batches: Iterable[Batch], split: str) -> Iterable[Batch]:
        return batches


class StepScheduler(Protocol):
    step: int
    epoch: int
    total_steps: int
    stop_reason: str | None

    def steps(self, dataloader: Loader) -> Iterator[list[Batch]]: ...

    def validation_batches(self, slot: str, dataloader: Loader) -> Iterator[Batch]: ...

    def due(self) -> Iterator[Action]:
        """Yield what is to be done after the current step, which is the same on every rank."""

    def request(self, action: Action) -> None: ...

    def stop(self, reason: str) -> None: ...


class Checkpointer(Protocol):
    def save(self, run: BaseRecipe) -> None:
        """Keep the state of each part in `run.stateful`."""

    def restore(self, run: BaseRecipe) -> None:
        """Give each part its state back, if there is a checkpoint."""
