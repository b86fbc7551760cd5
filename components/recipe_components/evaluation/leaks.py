"""Counts the prompts that a model is judged on and also trained on."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np

from recipe_components.data.info import TokenDatasetInfo
from recipe_engine import ENDLESS, BaseRecipe, Callback
from recipe_engine.declarations import LoaderInfo

log = logging.getLogger(__name__)


@runtime_checkable
class HasPrompts(Protocol):
    """An evaluator with prompts of its own."""

    def prompt_digests(self) -> np.ndarray:
        """Return their hashes, as `data.prompt_digests` makes them."""


class PromptLeaks(Callback):
    """Before training, say how many prompts of each validation set and evaluator are also in the training data.

    Letter case and spacing do not count. The numbers are kept in summary.json, as `leaks`.
    """

    def __init__(self, training_data: Any) -> None:
        self.training_data = training_data

    def on_start(self, run: BaseRecipe) -> None:
        if not run.mesh.ranks.is_first:
            return
        judged = last_prompts({slot: LoaderInfo(own).dataset for slot, own in run.validation_dataloaders.items()})
        for name, evaluator in run.evaluators.items():
            if isinstance(evaluator, HasPrompts) and len(digests := evaluator.prompt_digests()):
                judged[f"evaluators.{name}"] = digests
        if judged and len(self.training_data) == ENDLESS:
            log.info("The training data is a stream, so it is not searched for validation prompts.")
        if leaks := count_leaks(self.training_data, judged):
            run.summary["leaks"] = leaks
        for level, line in leak_report(leaks):
            log.log(level, line)


def last_prompts(datasets: Mapping[str, Any]) -> dict[str, np.ndarray]:
    finders = {slot: TokenDatasetInfo(dataset).prompt_digests for slot, dataset in datasets.items()}
    return {slot: find().last for slot, find in finders.items() if find}


def count_leaks(training_data: Any, judged: Mapping[str, np.ndarray]) -> dict[str, dict[str, int]]:
    if not (judged and (find := TokenDatasetInfo(training_data).prompt_digests)):
        return {}
    trained = find().every
    return {
        name: {"prompts": len(own), "in_training": int(np.isin(own, trained).sum())} for name, own in judged.items()
    }


def leak_report(leaks: Mapping[str, Mapping[str, int]]) -> Iterator[tuple[int, str]]:
    for name, own in leaks.items():
        line = f"{name}: {own['in_training']:,} of {own['prompts']:,} prompts are also in the training data."
        if own["in_training"]:
            yield logging.WARNING, f"{line} Its scores will look better than the model is. Take them out of either."
        else:
            yield logging.INFO, line
