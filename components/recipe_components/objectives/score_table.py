"""Computes, before the first step, every score that a run will ask of its reference."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import xxhash

from recipe_components.execution import SequentialExecutor
from recipe_components.lm.batches import TokenBatch
from recipe_components.objectives.reference_scores import Reference, keys_of
from recipe_components.progress import counted
from recipe_components.schedule.looking_ahead import steps_ahead
from recipe_components.storage.score_files import ScoreFile
from recipe_engine import BaseRecipe, OptionError, WholeStep

log = logging.getLogger(__name__)

Wanted = Callable[[WholeStep], list[TokenBatch]]


_LACKS_SCORES = (
    "has examples that its reference has not scored, and {source} no longer gives the weights that the run began "
    "with. Put that back, or go on with the run's earlier length, steps and validation sets."
)


class _Survey(NamedTuple):
    """What the steps that are to come will ask for.

    Attributes:
        digest: A hash of their micro-batches on all ranks.
        lacking: The numbers, among them, of the steps that ask for a score that is not known by then.
    """

    digest: str
    lacking: set[int]


def precompute(reference: Reference, run: BaseRecipe, wanted: Wanted) -> None:
    """Fill the reference's table. A score comes from the micro-batch that training will first have it in."""
    reference.uses_table, steps = True, partial(_steps_ahead, run, wanted)
    with run.generators.preserved():
        if not (survey := _surveyed(reference, run, steps())).lacking:
            return
        file = None if run.step else _file_for(reference, run, survey, *next(steps()))
        if run.mesh.ranks.all(bool(cached := file and file.read())) and cached:
            reference.table = dict(zip(cached["keys"].read().tolist(), cached["scores"].read().tolist(), strict=True))
            return log.info(f"objective: the reference's {len(reference.table):,} scores are from the cache.")
        log.info("objective: computing the reference's scores for the steps to come.")
        with reference.as_before_step_1(run, _LACKS_SCORES):
            lacking = (item for number, item in enumerate(steps()) if number in survey.lacking)
            for step, batches in counted(lacking, len(survey.lacking), "reference"):
                scores = zip(batches, reference.computed(step, batches), strict=True)
                own = [item for batch, row in scores for item in zip(keys_of(batch), row.tolist(), strict=True)]
                for key, value in (item for items in run.mesh.ranks.gather(own) for item in items):
                    reference.table.setdefault(key, value)
    if file and run.mesh.ranks.is_first:
        file.write({"keys": torch.tensor([*reference.table]), "scores": torch.tensor([*reference.table.values()])})


def _steps_ahead(run: BaseRecipe, wanted: Wanted) -> Iterator[tuple[WholeStep, list[TokenBatch]]]:
    """Yield each step that is to come and each validation set, with the batches to score."""
    if not isinstance(executor := run.executor, SequentialExecutor):
        raise OptionError("", "cannot look ahead with this executor. Use the default one, or name models.reference.")
    for own, is_training in steps_ahead(run):
        batches = list(own)
        if is_training:
            executor.grouping.try_out(batches, is_training)
        yield (step := executor.whole_step(batches, is_training)), wanted(step)


def _surveyed(reference: Reference, run: BaseRecipe, steps: Iterator[tuple[WholeStep, list[TokenBatch]]]) -> _Survey:
    digest, known, lacking = xxhash.xxh3_128(), set(reference.table), set()
    for number, (_, batches) in enumerate(steps):
        by_rank = run.mesh.ranks.gather([keys_of(batch) for batch in batches])
        digest.update(repr(by_rank).encode())
        if new := {key for own in by_rank for keys in own for key in keys} - known:
            lacking.add(number)
            known |= new
    return _Survey(digest.hexdigest(), lacking)


def _file_for(
    reference: Reference, run: BaseRecipe, survey: _Survey, step: WholeStep, batches: list[TokenBatch]
) -> ScoreFile | None:
    """Return the cache's entry, if the model has an identity.

    One micro-batch's own scores are part of the key. They tell apart whatever else changes the model's arithmetic,
    such as quantization, an adapter's scale, or other kernels.
    """
    spec = (run.recipe.models["reference"] if reference.named else run.recipe).specs["model"]
    if not (reference.first and (base := spec.info.identify and spec.info.identify(spec.settings))):
        return None
    sample = run.mesh.ranks.gather(reference.computed(step, batches[:1])[0].tolist())
    model = reference.identity or [base.commit, base.fingerprint, spec.written.get("config"), reference.first.checksum]
    return ScoreFile(["reference", model, run.mesh.precision, survey.digest, sample])
