"""From a checked recipe to a finished run."""

import logging
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

from recipe_engine.assemble import Assembler
from recipe_engine.config.loading import check_recipe
from recipe_engine.config.sources import Source, python_overrides
from recipe_engine.config.spec import Recipe
from recipe_engine.config.tree import Findings
from recipe_engine.errors import (
    MORE_DETAIL,
    RecipeError,
    Signalled,
    TrainingError,
    file_problem,
    first_line,
    is_contact_lost,
)
from recipe_engine.in_program import in_program
from recipe_engine.job import Job
from recipe_engine.job_variables import rank_count
from recipe_engine.mesh import Mesh, mesh_for
from recipe_engine.out_of_memory import memory_explained
from recipe_engine.result import Result
from recipe_engine.rng import Generators
from recipe_engine.run_folder import RunFolder, claim_folder
from recipe_engine.same_base import do_without_base, hold_commits
from recipe_engine.streams import forgiving_streams

log = logging.getLogger(__name__)


def run(path: Source, overrides: Mapping[str, Any] | None = None) -> Result:
    """Train, or resume if the recipe's `output_dir` holds this run. Under torchrun, call it on every rank.

    Args:
        path: A recipe file, the name of a bundled recipe, or the recipe itself as a mapping.
        overrides: Values by dotted key, such as `{"swap.prefetch": 1}`. None removes a key.

    Raises:
        RecipeError: The recipe, its data or its checkpoint was refused.
        SystemExit: The run has saved and stopped on a signal. In a notebook, an interrupt stays a KeyboardInterrupt.
    """
    with in_program():
        return launch(check_recipe(path, python_overrides(overrides), Findings(), True, rank_count()))


def launch(recipe: Recipe) -> Result:
    mesh, distributed = mesh_for(recipe, rank_count()), recipe.specs["distributed"]
    job = Job(mesh.device, timedelta(minutes=distributed.settings.get("timeout_minutes", 10)))
    try:
        with Generators(mesh.device).preserved(), forgiving_streams(), _file_problems_as(RecipeError):
            return _launch_in(job, recipe, replace(mesh, ranks=job.ranks))
    except Exception as error:
        if job.ranks.count > 1:
            vars(error)["first_failure"] = job.first_failure(error)
        raise


def _launch_in(job: Job, recipe: Recipe, mesh: Mesh) -> Result:
    recipe.output_dir = recipe.output_dir or job.earlier_folder()
    with claim_folder(recipe, job.ranks) as folder:
        job.remember_folder(folder.path)
        if mesh.device.type == "mps":  # There, `auto` once meant another precision.
            mesh = replace(mesh_for(recipe, earlier_precision=folder.earlier_precision()), ranks=mesh.ranks)
        parts = Assembler(recipe, mesh, folder.path)
        if folder.is_complete:
            hold_commits(recipe, bases := folder.previous.get("bases", {}))
            do_without_base(recipe, bases, folder.path)
            parts.build_tokenizer()
            folder.check_data({"dataset": parts.build("dataset")})
            log.info(f"This run has already finished, so nothing was changed: {folder.path}")
            summary = folder.previous
        else:
            folder.check_can_continue()
            job.ranks.without_timeout(lambda: folder.hold_bases(job.ranks))
            with parts.in_use:
                _train(parts, folder, job)
            summary = folder.summary
    return Result(folder.path, summary, recipe.objects)


def _train(parts: Assembler, folder: RunFolder, job: Job) -> None:
    loop = parts.build("recipe")
    with memory_explained(parts.recipe):
        loop.setup(parts, folder)
    # No rank may still be reading the folder when it changes.
    job.ranks.gather(None)
    folder.check_goes_on(loop.step, loop.step_scheduler.total_steps)
    folder.start(parts.mesh, loop.step)
    try:
        with _settings_blamed(parts), memory_explained(parts.recipe), _file_problems_as(TrainingError):
            loop.train()
    except BaseException as error:
        with suppress(OSError):  # A full disk must not hide the error that it has caused.
            if isinstance(error, KeyboardInterrupt):
                folder.end("stopped", "interrupted")
            else:
                folder.end("failed", _reason(error, job))
        raise
    if loop.step < loop.step_scheduler.total_steps:
        folder.end("stopped", loop.step_scheduler.stop_reason, loop.resume_overrides)
    else:
        folder.end("finished", f"all {loop.step} steps are done")
    # Nor may one leave before the first has written all, because torchrun would then end the others.
    if stop_signal := next(filter(None, job.ranks.gather(loop.stop_signal)), None):
        raise Signalled(stop_signal)


@contextmanager
def _file_problems_as(kind: type[RecipeError | TrainingError]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if problem := file_problem(error):
            raise kind(problem) from error
        raise


@contextmanager
def _settings_blamed(parts: Assembler) -> Iterator[None]:
    """torch's optimizers and schedulers find fault with some of their arguments only when they step."""
    try:
        yield
    except (AssertionError, ArithmeticError, RuntimeError, ValueError) as error:
        frame = list(traceback.walk_tb(error.__traceback__))[-1][0]
        module = frame.f_globals.get("__name__", "")
        path = "lr_scheduler" if module == "torch.optim.lr_scheduler" else "optimizer"
        if not module.startswith("torch.optim.") or is_contact_lost(error):
            raise
        complaint = f"failed in a step: {first_line(error)}. Check its options. {MORE_DETAIL}"
        raise TrainingError(str(parts.refusal(path, complaint))) from error


def _reason(error: BaseException, job: Job) -> str:
    if job.ranks.count == 1:
        return f"{type(error).__name__}: {first_line(error)}"
    failure = job.first_failure(error)
    return f"rank {failure.rank}: {failure.text.splitlines()[0]}"
