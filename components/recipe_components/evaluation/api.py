"""Replies to many rows, and their scores, from any model. `generate --data` and `eval` are thin over these."""

import logging
import secrets
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from recipe_components.checkpoint.stored_run import StoredRun
from recipe_components.evaluation.cases import Case, sound
from recipe_components.evaluation.exam import Exam
from recipe_components.evaluation.own_metrics import Named, metrics_named
from recipe_components.evaluation.row_files import (
    Completions,
    check_replaceable,
    check_target,
    record_of,
    with_reply,
    write_scores,
)
from recipe_components.evaluation.sources import Rows
from recipe_components.evaluation.subject import Subject, opened
from recipe_components.evaluation.tasks import read_cases
from recipe_components.progress import counted
from recipe_components.prompting_options import Options
from recipe_components.report.scores import score_table, worst_rows
from recipe_engine import OptionError, RecipeError
from recipe_engine.config.rows import GivenRows
from recipe_engine.errors import some
from recipe_engine.files import with_home

log = logging.getLogger(__name__)

Model = str | Path | StoredRun
# A file, or a list of files as `Path`s. Or any sequence of rows or texts.
Data = str | Path | Sequence[Any]


@dataclass(frozen=True)
class Evaluation:
    """A model's scores on a task. It prints as the table of `recipe-run eval`.

    Attributes:
        outcome: What `eval --json` prints.
        rows: Each row again with its `completion` and `scores`, and those of the base under `base`.
    """

    outcome: dict[str, Any]
    rows: list[dict[str, Any]]
    worst: str

    @property
    def metrics(self) -> dict[str, float]:
        return self.outcome["metrics"]

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, (self.worst, score_table(self.outcome))))


def generate(model: Model, data: Data, to: str | Path | None = None, **options: Any) -> list[dict[str, Any]]:
    """Return each row again, in order, with the model's reply under "completion".

    Args:
        to: A file that gets each row as it is done. If it has some already, only the others are made.
        options: Those of `Options`.
    """
    own, given, target = Options(**options), _listed(data), with_home(to) if to else None
    if target:
        check_target(target, given)
    file = Completions(target) if target else None
    if own.seed is None and own.temperature:
        earlier = file.earlier.get("--seed") if file else None
        own = replace(own, seed=secrets.randbits(63) if earlier is None else earlier)
    with file.locked() if file else nullcontext(), opened(model, own) as subject:
        task = subject.task(takes_texts=True)
        cases = read_cases(task, [subject.rows(given, "line")], own.seed or 0, own.max_rows, False)
        lines = file.resume([case.row for case in cases], subject.identity()) if file else []
        if lines:
            log.info(f"{to} has {min(len(lines), len(cases)):,} of the {len(cases):,} replies already.")
        if left := cases[len(lines) :]:
            with subject.trained() as module, torch.no_grad():
                list(sound(((case.place, partial(task.check, case, module, {"reply"})) for case in left), False))
                answers, waiting = task.answers(left, module, subject.mesh, {"reply"}), {}
                for number, answer in counted(answers, len(cases), "Generating", first := len(lines)):
                    added = {"completion": answer.completion} | ({"cut_off": True} if answer.is_cut else {})
                    waiting[first + number] = with_reply(left[number].row, added)
                    while len(lines) in waiting:
                        lines.append(waiting.pop(len(lines)))
                        if file:
                            file.append(lines[-1])
    _warn_of_cuts([case for case, line in zip(cases, lines, strict=False) if line.get("cut_off")], len(cases), own)
    return lines[: len(cases)]


def evaluate(
    model: Model,
    data: Data | None = None,
    metrics: Sequence[Named] = (),
    base: bool = False,
    to: str | Path | None = None,
    worst: int = 3,
    **options: Any,
) -> Evaluation:
    """Score a model's replies.

    Args:
        data: By default, the run's validation data.
        metrics: Names and functions. By default, those that suit the rows.
        base: Also score the model that it was trained from, and give the difference.
        to: A file for each row with its reply and scores.
        worst: How many of the worst rows to show.
        options: Those of `Options`.
    """
    own, given, target = Options(**options), None if data is None else _listed(data), with_home(to) if to else None
    if target:
        check_target(target, given)
        check_replaceable(target)
    with opened(model, own) as subject:
        if base:
            subject.require_base()
        exam = _exam(subject, given, [metrics] if isinstance(metrics, str) else metrics)
        with subject.trained() as module:
            exam.check(module)
            scores = exam.scores(exam.answers(module, subject.mesh, "Evaluating"))
        del module  # So that a whole base model has its room.
        before = None
        if base and not scores.failures:
            with subject.base() as module:
                before = exam.scores(exam.answers(module, subject.mesh, "Evaluating the base"))
    lines = list(exam.lines(scores))
    if before:
        lines = [line | {"base": earlier} for line, earlier in zip(lines, exam.lines(before), strict=True)]
    rows = [with_reply(case.row, line) for case, line in zip(exam.cases, lines, strict=True)]
    if target:
        write_scores(target, rows)
    for failure in (*scores.failures, *(before.failures if before else ())):
        raise failure
    shown = [exam.shown(number) | line for number, line in enumerate(lines)]
    return Evaluation(exam.outcome(scores, before), rows, worst_rows(shown, worst))


def _exam(subject: Subject, data: Rows | None, names: Sequence[Named]) -> Exam:
    task, own = subject.task(), subject.options
    try:
        metrics = metrics_named(names, subject.is_classifier)
    except RecipeError as error:
        raise RecipeError(f"--metric: {error}") from error
    for path in (path for path in data if record_of(path).is_file()) if isinstance(data, list) else ():
        cause = "New ones are made, and a `completion` is the reference where a row has no other"
        log.warning(f"{path} holds a model's replies, which are not what is scored. {cause}.")
    if data is None:
        for name in (name for name in ("columns", "encoding", "field") if vars(own)[name]):
            raise RecipeError(f"--{name} is for --data. The validation data is read as the run read it.")
        return Exam.of_dataset(task, *subject.validation_data(), metrics, own.seed or 0, own.max_rows)
    return Exam.of_rows(task, [subject.rows(data)], metrics, own.seed or 0, own.max_rows, False)


def _listed(data: Data) -> Rows:
    given: Any = [Path(data)] if isinstance(data, str | Path) else data
    if isinstance(given, list | tuple):
        if given and all(isinstance(own, Path) for own in given):
            return list(map(with_home, given))
        given = [{"text": own} if isinstance(own, str) else own for own in given]
    try:
        return GivenRows.of(given, "rows")
    except OptionError as error:
        raise RecipeError(f"The data {error.complaint}") from error


def _warn_of_cuts(cut: Sequence[Case], total: int, options: Options) -> None:
    if cut:
        count, places = f"{len(cut):,} of {total:,} replies", some(case.place for case in cut)
        log.warning(f'{count} were cut off, and are marked "cut_off": {places}. The limit is {options.max_new_tokens}.')
