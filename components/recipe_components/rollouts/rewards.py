"""Scores replies with the user's functions, with `eval`'s metrics and with reward models."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from recipe_components.data.file_rows import hash_file
from recipe_components.data.info import TokenDatasetInfo
from recipe_components.data.prompt_encoding import key_of
from recipe_components.data.prompter import Prompt
from recipe_components.data.row_sets import RowSet
from recipe_components.data.shapes import Conversation
from recipe_components.evaluation.cases import Answer, Case, Words, sound
from recipe_components.evaluation.list_functions import fields_of, lists_of
from recipe_components.evaluation.metrics import Metric
from recipe_components.evaluation.own_metrics import (
    MetricFailed,
    metric_of,
    metrics_named,
    scores_from_lists,
    takes_lists,
)
from recipe_components.evaluation.reading import CaseReader, read_reply
from recipe_components.models.same_tokenizer import own_tokenizer
from recipe_components.rollouts.groups import Group
from recipe_components.rollouts.reward_models import RewardModel
from recipe_engine import BaseRecipe, OptionError, RecipeError
from recipe_engine.errors import suggest

# What a function in TRL's form may take besides the row's fields.
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class ModelReward:
    """Names the entry of `models` whose score is the reward."""

    model: str


Reward = str | Callable[..., Any] | ModelReward


class Rewards:
    """A reply's reward is the weighted sum of those that apply to it.

    Attributes:
        references: By its key, the words of each row's own reply, if a reward compares with those.
        fields: Those that any row has.
    """

    def __init__(self, named: Mapping[str, Reward], weights: Mapping[str, float], reader: CaseReader) -> None:
        self.named, self.weights, self.reader = named, weights, reader
        self.metrics: dict[str, Metric] = {
            name: metric_of(own, name) if callable(own) else metrics_named([own], False)[0]
            for name, own in named.items()
            if not isinstance(own, ModelReward)
        }
        self.list_functions = {name: own for name, own in named.items() if callable(own) and takes_lists(own)}
        self.models: dict[str, RewardModel] = {}
        self.references: dict[int, Words | None] = {}
        self.fields: set[str] = set()

    def look_through(self, datasets: Sequence[Any]) -> None:
        """Find now, before a model is loaded, what would keep a row from being scored."""
        row_sets = [rows for own in datasets for rows in TokenDatasetInfo(own).row_sets] if self.metrics else []
        rows = ((rows.place_of(row), partial(self._note, row, rows)) for rows in row_sets for row in rows)
        for _ in sound(rows, skips_bad=False):
            pass
        for name, function in self.list_functions.items() if row_sets else ():
            for lacking in (own for own in _required_by(function) if own not in {*self.fields, *_ALWAYS_GIVEN}):
                known = sorted(self.fields)
                hint = suggest(lacking, [*known, *_ALWAYS_GIVEN], f"The rows have {', '.join(known)}.")
                raise OptionError(f"rewards.{name}", f"takes `{lacking}`, which no row has.{hint}")

    def _note(self, row: Any, rows: RowSet) -> None:
        self.fields.update(fields_of(row.value))
        if comparing := [own for name, own in self.metrics.items() if name not in self.list_functions]:
            case = self.reader.read(row, rows)
            for metric in comparing:
                metric.check(case)
            self.references[key_of(row.value)] = case.reference

    def sources(self) -> dict[str, str]:
        """Hash the file of each function, which also has whatever helpers and constants it uses."""
        return {name: hash_file(file) for name, own in self.named.items() if callable(own) and (file := _file_of(own))}

    def take_models(self, run: BaseRecipe) -> None:
        for name, own in self.named.items():
            if isinstance(own, ModelReward):
                tokenizer = own_tokenizer(run.recipe.models[own.model]) or run.tokenizer
                self.models[name] = RewardModel(own.model, run.models[own.model], tokenizer)

    def score(self, groups: Sequence[Group], run: BaseRecipe) -> dict[str, list[float]]:
        """Give each reply its scores and its reward, and return the numbers that the functions have logged."""
        logged: dict[str, list[float]] = defaultdict(list)
        if not (groups and self.named):
            return logged
        read = list(map(self._read, groups))
        cases = [case for case, answers in read for _ in answers]
        answers = [answer for _, own in read for answer in own]
        replies = [reply for group in groups for reply in group.replies]

        def arguments() -> dict[str, Any]:
            scheduler = run.step_scheduler
            state = SimpleNamespace(
                global_step=max(run.step - 1, 0), max_steps=scheduler.total_steps, epoch=scheduler.epoch
            )
            return {
                **{name: [None] * len(cases) for name in self.fields},
                **lists_of(cases, answers),
                "trainer_state": state,
                "log_metric": lambda name, value: logged[name].append(float(value)),
                "log_extra": lambda column, values: None,
            }

        for name in self.named:
            try:
                found = (
                    self.models[name].scores(read)
                    if name in self.models
                    else self._counted(name, cases, answers, arguments)
                )
            except MetricFailed as failure:
                raise RecipeError(f"rollouts.rewards.{failure}") from failure
            for reply, case, score in zip(replies, cases, found, strict=True):
                if score is not None and not np.isfinite(score):
                    raise RecipeError(
                        f"rollouts.rewards.{name} has given {score} for {case.place}. Use a wider precision."
                    )
                reply.scores[name] = score
        for reply in replies:
            terms = [self.weights.get(name, 1.0) * own for name, own in reply.scores.items() if own is not None]
            reply.reward = sum(terms) if terms else None
        return logged

    def _counted(
        self, name: str, cases: Sequence[Case], answers: Sequence[Answer], arguments: Callable[[], dict[str, Any]]
    ) -> list[float | None]:
        metric, function = self.metrics[name], self.list_functions.get(name)
        counts = scores_from_lists(function, name, cases, arguments) if function else metric.count(cases, answers)
        return [None if np.isnan(total := metric.total(np.array(own, float))) else float(total) for own in counts]

    def _read(self, group: Group) -> tuple[Case, list[Answer]]:
        prompt, prompter = group.prompt, self.reader.prompter
        request = own if isinstance(own := prompt["request"], str) else Conversation(own, prompt["tools"])
        case = Case(prompt["row"], prompt["place"], request, reference=self.references.get(prompt["key"]))
        shown = Prompt(prompter.tokenizer.decode(prompt["input_ids"]), {})
        return case, [
            Answer(*read_reply(own.text, case, shown, prompter), own.is_cut, tokens=own.tokens) for own in group.replies
        ]


def _required_by(function: Callable[..., Any]) -> Iterator[str]:
    for name, own in inspect.signature(function).parameters.items():
        if own.default is own.empty and own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL):
            yield name


def _file_of(function: Any) -> Path | None:
    own = inspect.unwrap(function.func if isinstance(function, partial) else function)
    code = getattr(own if inspect.isroutine(own) else type(own).__call__, "__code__", None)
    return file if code and (file := Path(code.co_filename)).is_file() else None
