"""What a model says or draws while it trains. samples.jsonl lists it, and any logger with `log_samples` gets it."""

from collections.abc import Sequence

from recipe_engine import BaseRecipe, Sample
from recipe_engine.abilities import LogsSamples


def publish(run: BaseRecipe, step: int, samples: Sequence[Sample]) -> None:
    for logger in run.loggers:
        if isinstance(logger, LogsSamples):
            logger.log_samples(step, samples)
