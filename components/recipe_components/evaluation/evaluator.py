"""Evaluates the model as it trains."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from recipe_components.data.prompting import Prompting
from recipe_components.data.text_files import Encoding
from recipe_components.evaluation.cases import Answer
from recipe_components.evaluation.exam import Exam, Scores
from recipe_components.evaluation.metrics import METRICS
from recipe_components.evaluation.own_metrics import metrics_named
from recipe_components.evaluation.reading import CaseReader
from recipe_components.evaluation.row_files import write_rows
from recipe_components.evaluation.sources import reading_options, rows_in
from recipe_components.evaluation.tasks import Labelling, Task, Writing
from recipe_components.generation.attachments import read_tools_file
from recipe_components.lm import GenerationSettings
from recipe_components.report.replies import replies_file, replies_files
from recipe_components.traits import CLASSIFIER, DENOISER, SCORER
from recipe_engine import BaseRecipe, Callback, NoEffect, OptionError, Recipe, RecipeError
from recipe_engine.config.rows import GivenRows, Rows
from recipe_engine.config.spec import map_specs
from recipe_engine.config.values import InputPath
from recipe_engine.declarations import DatasetInfo
from recipe_engine.errors import some

log = logging.getLogger(__name__)

_LATER = "Use `recipe-run eval` on the result or its checkpoints."

if TYPE_CHECKING:
    MetricName = str
else:
    MetricName = Literal[tuple(METRICS)]


class Evaluator(Callback):
    """Score the model's replies to a task's rows whenever validation is due. The training stays the same, bit for bit.

    A row's last reply is the reference, and the rest is the prompt. For a classifier, the label is the reference.

    Args:
        path: A file, a folder, a pattern or a list of those. By default, the rows of the first validation set.
        rows: In place of `path`, the rows themselves, as for a data set.
        metrics: Names such as `exact_match`, and your own as `file.py:function`. By default, those that suit the rows.
        max_rows: Use only this many rows.
        max_new_tokens: Where a reply is cut off.
        temperature: At 0, decoding is greedy. Above it, a row's draws depend only on the run's seed and the row.
        stop: Texts at which a reply ends.
        batch_size: The most rows that go through the model together.
        system: A system message to put before each. By default the row's, or the one that all of the training data has.
        tools: A JSON file with the tools that the model may call. By default, each row's own.
        plain: Continue each prompt as it is, without the chat template.
        columns: As for a data set. By default, this and `format` are those of the training data.
        format: As for a data set.
        on_bad_row: Whether a row of `path` that cannot be used stops the run or is counted and left out.
        encoding: The code page of files that are not UTF-8, UTF-16 or UTF-32.
        field: For a JSON object that holds several lists, or a workbook with several sheets, the one to read.
    """

    conflicts: ClassVar = {DENOISER: "that model writes no text. Use callbacks.sample_images."}

    def __init__(
        self,
        recipe: Recipe,
        tokenizer: Any,
        processor: Any,
        training_data: Any,
        validation_data: Mapping[str, Any],
        path: InputPath | Annotated[list[InputPath], Field(min_length=1)] | None = None,
        metrics: Annotated[list[MetricName | Callable[..., Any]], Field(min_length=1)] | None = None,
        max_rows: PositiveInt | None = None,
        max_new_tokens: PositiveInt = 256,
        temperature: NonNegativeFloat = 0.0,
        stop: list[Annotated[str, Field(min_length=1)]] | None = None,
        batch_size: PositiveInt = GenerationSettings.batch_size,
        system: str | None = None,
        tools: InputPath | None = None,
        plain: bool = False,
        columns: dict[str, str] | None = None,
        format: dict[str, str] | None = None,
        on_bad_row: Literal["refuse", "skip"] = "refuse",
        encoding: Encoding | None = None,
        field: str | None = None,
        rows: Rows | None = None,
    ) -> None:
        self.exam: Exam | None = None
        self.has_own_rows = path is not None or rows is not None
        self.is_specific = self.has_own_rows or bool(metrics)
        self.state: dict[str, Any] = {}
        if _obstacle(self.has_own_rows, recipe):
            return
        if tokenizer is None:
            raise OptionError("", "needs a tokenizer, and the model has none. Name one in `tokenizer`.")
        info, like = DatasetInfo(training_data), reading_options(recipe)
        like |= {"encoding": encoding, "field": field}
        prompting, is_classifier = Prompting.of(recipe, info.prompt_style), recipe.provides(CLASSIFIER)
        chosen = metrics_named(metrics or (), is_classifier)
        task: Task = Labelling(tokenizer, like.get("max_length"), batch_size)
        if not is_classifier:
            offered = read_tools_file(Path(tools)) if tools else None
            settings = GenerationSettings(max_new_tokens, temperature, info.stop_tokens, batch_size, prompting.context)
            task = Writing(CaseReader(prompting, tokenizer, processor, plain, system, offered), settings, stop or ())
        if not self.has_own_rows:
            slot, dataset = next(iter(validation_data.items()))
            try:
                self.exam = Exam.of_dataset(task, dataset, slot, chosen, recipe.seed, max_rows)
            except RecipeError as error:
                self._leave_out(error)
        else:
            paths = [Path(own) for own in (path if isinstance(path, list) else [path]) if own]
            found = rows_in(
                paths or GivenRows.of(rows, "rows"), prompting.reader(columns, format), like, processor is not None
            )
            self.exam = Exam.of_rows(task, [found], chosen, recipe.seed, max_rows, on_bad_row == "skip")
        if self.exam and recipe.axis_sizes["cp_size"] > 1 and self.exam.reads & {"likelihood", "choices"}:
            log.warning(f"An evaluator is left out, since distributed.cp_size cuts the rows that it scores. {_LATER}")
            self.exam = None
        self.settings = max_new_tokens, temperature, stop, plain

    def _leave_out(self, error: RecipeError) -> None:
        """Rows and metrics that nobody has named must not stop a run."""
        if self.is_specific:
            raise error
        log.warning(f"An evaluator is left out, since it cannot use the validation data. {error.problems[0]}")
        self.exam = None

    def prompt_digests(self) -> np.ndarray:
        return self.exam.prompt_digests() if self.exam and self.has_own_rows else np.array([])

    def on_start(self, run: BaseRecipe) -> None:
        if not self.exam:
            return
        self.name = run.callbacks.path_of(self).partition(".")[2]
        try:
            self.exam.check(run.model)
        except RecipeError as error:
            return self._leave_out(error)
        now = self.exam.fingerprints(self.settings)
        run.summary.setdefault("evaluator_hashes", {}).update({f"{self.name}/{key}": now[key] for key in now})
        if changed := [
            key for key, before in self.state.get("fingerprints", {}).items() if now.get(key, before) != before
        ]:
            log.warning(f"evaluators.{self.name} has changed, so its earlier {some(changed)} no longer count.")
            self.state.pop("outcome", None)
        first = self.state.get("first", {"counts": {}})
        first["counts"] = {key: own for key, own in first["counts"].items() if key in now and key not in changed}
        self.state |= {"fingerprints": now, "first": first}
        if "outcome" in self.state:
            run.summary.setdefault("evaluations", {})[self.name] = self.state["outcome"]
        for step, file in replies_files(run.output_dir, self.name).items() if run.mesh.ranks.is_first else ():
            if step > run.step or not run.step:  # Those steps are taken again.
                file.unlink()

    def evaluate(self, run: BaseRecipe) -> Mapping[str, Any]:
        if not self.exam:
            return {}
        answers = self._answers(self.exam, run)
        # One rank scores, since a user's function might not give all the same numbers.
        self.state = run.mesh.ranks.from_first(partial(self._scored, self.exam, answers, run))
        outcome = run.summary.setdefault("evaluations", {})[self.name] = self.state["outcome"]
        values = {name: math.nan if value is None else value for name, value in outcome["metrics"].items()}
        return values | ({"cut_off": outcome["cut_off"]} if "cut_off" in outcome else {})

    def _answers(self, exam: Exam, run: BaseRecipe) -> list[Answer]:
        mesh, label = run.mesh, f"Evaluating {self.name}"
        if mesh.splits_model:  # Ranks that share a model must all make the same calls.
            return exam.answers(run.model, mesh, label)
        count = mesh.ranks.count
        shares = mesh.ranks.each(partial(exam.answers, run.model, mesh, label, slice(mesh.ranks.rank, None, count)))
        return [shares[number % count][number // count] for number in range(len(exam.cases))]

    def _scored(self, exam: Exam, answers: list[Answer], run: BaseRecipe) -> dict[str, Any]:
        """Keep the replies, and return the new state. The first scores are those that later ones are compared with."""
        scores = exam.scores(answers)
        lines = (exam.shown(number) | line for number, line in enumerate(exam.lines(scores)))
        write_rows(replies_file(run.output_dir, self.name, run.step), lines)
        for failure in scores.failures:
            if run.step == 0:
                raise RecipeError(f"evaluators.{self.name}: {failure}") from failure
            log.warning(f"evaluators.{self.name} has no score at step {run.step}: {failure}")
        if (first := self.state["first"])["counts"]:
            # A metric that has come later counts no row of the first.
            counts = {name: np.array(first["counts"].get(name, 0 * own)) for name, own in scores.counts.items()}
            before = Scores([Answer(is_cut=is_cut) for is_cut in first["are_cut"]], counts)
            outcome = exam.outcome(scores, before) | {"base_step": first["step"]}
        else:
            first = {"step": run.step, "are_cut": [answer.is_cut for answer in answers]}
            first["counts"] = {name: own.tolist() for name, own in scores.counts.items()}
            outcome = exam.outcome(scores)
        return self.state | {"first": first, "outcome": outcome | {"step": run.step}}

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = dict(state)

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        has_own_rows = options["path"] is not None or options["rows"] is not None
        if obstacle := _obstacle(has_own_rows, recipe):
            yield NoEffect("", f"has no effect {obstacle}")
        try:
            named = map_specs(options["metrics"] or [], lambda spec: spec.target)
            metrics_named(named, recipe.provides(CLASSIFIER))
        except RecipeError as error:
            yield OptionError("metrics", f"cannot be used: {error}")
        for option in ("encoding", "field") if options["rows"] is not None else ():
            if options[option]:
                yield NoEffect(option, "has no effect on rows. Remove it.")
        for option in () if has_own_rows else ("columns", "format", "encoding", "field"):
            if options[option]:
                yield NoEffect(option, "has no effect without path: a validation set is read with its own options.")


def _obstacle(has_own_rows: bool, recipe: Recipe) -> str | None:
    """Say why nothing can be evaluated. That is no error, since a recipe's evaluator should not bar an override."""
    if not (has_own_rows or recipe.validated_slots):
        return "without rows. Name them in its path, or add a validation set."
    if recipe.provides(SCORER):
        return "on a reward model, which writes no reply. Validation gives its accuracy. Remove it."
    if recipe.axis_sizes["pp_size"] > 1:
        return f"under distributed.pp_size, whose stages cannot pass single tokens on. {_LATER}"
    if "distributed" in recipe.specs and recipe.specs["distributed"].options.get("sequence_parallel"):
        return f"under distributed.sequence_parallel, which cannot share out a single token. {_LATER}"
    return None
