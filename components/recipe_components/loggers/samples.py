"""What a model says or draws while it trains. samples.jsonl lists it, and any logger with `log_samples` gets it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from recipe_engine.recipe import BaseRecipe


class Sample(NamedTuple):
    """A prompt, and the reply or else the file of the picture or video."""

    prompt: str
    text: str | None = None
    path: Path | None = None


def publish(run: BaseRecipe, step: int, samples: Sequence[Sample]) -> None:
    for logger in run.loggers:
        if hasattr(logger, "log_samples"):
            logger.log_samples(step, samples)
