"""The optional methods of a component. It has an ability by having the methods, and needs no base class."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from recipe_engine.protocols import Batch, Loader

if TYPE_CHECKING:
    from torch import Tensor, nn

    from recipe_engine.recipe import BaseRecipe


@runtime_checkable
class SplitsBatches(Protocol):
    """An objective whose loss is the sum of the losses of a batch's parts."""

    def split(self, batch: Batch) -> list[Batch]:
        """Return smaller batches to try when memory runs out, or the batch alone if it cannot be split."""


@runtime_checkable
class DerivesMetrics(Protocol):
    """An objective with validation metrics that are not means."""

    def from_means(self, means: Mapping[str, Any], /) -> Mapping[str, Any]:
        """Return further metrics, given the means over a whole validation set."""


@runtime_checkable
class HasSideLoss(Protocol):
    """An objective with a loss that arises inside the blocks."""

    def side_loss(self, target: Any, /) -> tuple[Tensor, dict[str, Any]]:
        """Return the loss and the sums of the blocks that have just run. A pipeline asks at each stage but the last."""


@runtime_checkable
class SizesMemory(Protocol):
    """An objective that tells a memory plan what autograd cannot."""

    @property
    def attention_per_example(self) -> bool:
        """Whether examples go through the model unpadded, with no mask the size of the row."""

    def working_bytes(self, tokens: int | None) -> int:
        """Return the memory that the loss needs besides its saved tensors, for at most this many tokens."""


@runtime_checkable
class SizesBatches(Protocol):
    """Rollouts whose batches are larger than the loader's, and so must be planned for before any is drawn."""

    def at_full_size(self, loader: Loader, /) -> Loader:
        """Return a loader whose batches and lengths are as large as `roll_out` could make them. The run uses that."""


@runtime_checkable
class ReportsMetrics(Protocol):
    """An optimizer with metrics of its own."""

    def take_figures(self) -> Mapping[str, Any]:
        """Return the metrics since the last call, which are logged with the step."""


class Sample(NamedTuple):
    """A prompt, with the reply or else the file of the picture or video."""

    prompt: str
    text: str | None = None
    path: Path | None = None


class ScoredSample(Sample):
    """A sample with its reward. That is no fourth field, since loggers may unpack the three."""

    reward: float | None = None

    @classmethod
    def of(cls, prompt: str, text: str, reward: float | None) -> ScoredSample:
        sample = cls(prompt, text)
        sample.reward = reward
        return sample


def reward_of(sample: Sample) -> float | None:
    return sample.reward if isinstance(sample, ScoredSample) else None


@runtime_checkable
class LogsSamples(Protocol):
    """A logger that takes what the model writes or draws during training."""

    def log_samples(self, step: int, samples: Sequence[Sample]) -> None: ...


@runtime_checkable
class LogsStatistics(Protocol):
    """A logger that takes numbers which only some steps have, and keeps them whatever steps it otherwise leaves out."""

    def log_statistics(self, step: int, values: Mapping[str, float]) -> None:
        """Take numbers of a step that is not logged yet."""


def publish_statistics(loggers: Iterable[object], step: int, values: Mapping[str, float]) -> None:
    for logger in loggers:
        if isinstance(logger, LogsStatistics):
            logger.log_statistics(step, values)


@runtime_checkable
class RecallsFirstWeights(Protocol):
    """A checkpointer that can show the model of a run that it has just resumed as that was before step 1.

    Attributes:
        started_from: In a run that has just started from a checkpoint, a note of which.
    """

    started_from: str | None

    def first_weights(self, run: BaseRecipe, started_from: str | None) -> AbstractContextManager[None]:
        """Return a context in which the model has those weights, unless their source has changed or is gone."""


@runtime_checkable
class RoundsArithmetic(Protocol):
    """A transform that rounds the model's arithmetic, which would hide whether a shortcut is sound."""

    def unrounded(self) -> AbstractContextManager[Any]:
        """Return a context in which it does not."""


@runtime_checkable
class FinishesExport(Protocol):
    """A transform with work to do on the model's files."""

    def finish_export(self, folder: Path) -> None:
        """Change or add to the folder, once all else is written and before it is published."""


@runtime_checkable
class DryRuns(Protocol):
    """A transform that cannot be applied to fake tensors, and so works out what it would do."""

    def dry_run(self, model: nn.Module) -> None:
        """Look at the model in place of `apply`, when it is built only to be measured."""


@runtime_checkable
class ServesInference(Protocol):
    """A transform that needs starting and stopping where no loop calls its hooks."""

    def serving(self) -> AbstractContextManager[Any]:
        """Return a context that lasts for as long as a model that is built for inference is in use."""
