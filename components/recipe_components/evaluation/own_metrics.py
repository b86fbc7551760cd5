"""Finds the metrics that a user names, and makes one of a user's own function."""

import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recipe_components.evaluation.cases import Answer, Case
from recipe_components.evaluation.list_functions import call_with, lists_of
from recipe_components.evaluation.metrics import EXTRA, METRICS, Metric
from recipe_engine import RecipeError
from recipe_engine.config.targets import Importer, raised_at
from recipe_engine.errors import first_line, suggest
from recipe_engine.extras import first_missing, missing_extra

Named = str | Callable[..., Any]

_OTHER_NAMES = {
    **dict.fromkeys(("completion", "prediction", "pred", "y_pred", "hypothesis"), "reply"),
    **dict.fromkeys(("y_true", "gold", "target", "expected", "label", "ref"), "reference"),
    "example": "row",
}
_TAKEN = ("step", "timestamp", "epoch", "cut_off")


class MetricFailed(RecipeError):
    """A user's function has raised an error, or has returned something other than a score."""


def metrics_named(names: Sequence[Named], is_classifier: bool) -> list[Metric]:
    """Raise `RecipeError` for a name that is none, or whose metric does not suit the model."""
    metrics = [_metric(name, is_classifier) for name in dict.fromkeys(names)]
    found = [metric.name for metric in metrics]
    for name in (name for name in found if found.count(name) > 1):
        raise RecipeError(f"two functions are named {name}. Give one another name.")
    return metrics


def _metric(name: Named, is_classifier: bool) -> Metric:
    if callable(name) or "." in name:
        return _of_function(name if callable(name) else Importer([Path.cwd()]).resolve(name), is_classifier)
    suited = [own for own, metric in METRICS.items() if (metric.reads == "label") == is_classifier]
    if name not in suited:
        kind = "a classifier" if is_classifier else "a model that writes"
        hint = suggest(name, suited if name not in METRICS else (), f"Use {', '.join(suited)} or file.py:function.")
        raise RecipeError(f"{name} is not a metric of {kind}.{hint}")
    if (module := METRICS[name].module) and first_missing([module]):
        raise RecipeError(f"{name} {missing_extra(module, EXTRA)}")
    return METRICS[name]


def _of_function(function: Callable[..., Any], is_classifier: bool) -> Metric:
    if (name := name_of(function)) in METRICS or name in _TAKEN:
        raise RecipeError(f"the name {name} is taken. Give the function another.")
    return metric_of(function, name, is_classifier)


def name_of(function: Callable[..., Any]) -> str:
    own = function.func if isinstance(function, partial) else function
    return getattr(own, "__name__", type(own).__name__).strip("<>")


def metric_of(function: Callable[..., Any], name: str, is_classifier: bool = False) -> Metric:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        raise RecipeError(f"{name} does not say what it takes. Call it from a function of your own.") from None
    source = name
    with suppress(OSError, TypeError):
        source = inspect.getsource(function.func if isinstance(function, partial) else function)
    if takes_lists(function):
        count = partial(_all_at_once, function, name)
    else:
        count = partial(_row_by_row, function, name, _roles(name, list(parameters.values())))
    return Metric(name, "label" if is_classifier else "reply", count, bounds=(-math.inf, math.inf), source=source)


def takes_lists(function: Callable[..., Any]) -> bool:
    """Tell a function in TRL's form: it names one of its lists, or takes any keyword and names no part of one row."""
    parameters = inspect.signature(function).parameters
    takes_any = any(own.kind is own.VAR_KEYWORD for own in parameters.values())
    is_by_row = any(_OTHER_NAMES.get(name, name) in ("reply", "row", "calls") for name in parameters)
    return not parameters.keys().isdisjoint(("prompts", "completions", "completion_ids")) or (
        takes_any and not is_by_row
    )


def _roles(name: str, parameters: Sequence[inspect.Parameter]) -> list[tuple[inspect.Parameter, str]]:
    """Say what each parameter gets: what its name says, or else the next of the reply, the reference and the row."""
    known = ("reply", "reference", "row", "prompt", "calls")
    roles = {own.name: role for own in parameters if (role := _OTHER_NAMES.get(own.name, own.name)) in known}
    left = [role for role in known[:3] if role not in roles.values()]
    for own in parameters:
        if own.name not in roles and own.default is own.empty and own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL):
            if not left:
                raise RecipeError(f"{name} takes `{own.name}`, and a metric gets only {', '.join(known)}.")
            roles[own.name] = left.pop(0)
    return [(own, roles[own.name]) for own in parameters if own.name in roles]


def _row_by_row(
    function: Callable[..., Any],
    name: str,
    roles: Sequence[tuple[inspect.Parameter, str]],
    cases: Sequence[Case],
    answers: Sequence[Answer],
) -> list[tuple[float, int]]:
    def counted(case: Case, answer: Answer) -> tuple[float, int]:
        given = {"reply": str(answer.words), "reference": case.reference and str(case.reference)}
        given |= {"row": dict(case.row), "prompt": case.prompt, "calls": answer.words.calls}  # type: ignore[dict-item]
        by_place = [given[role] for own, role in roles if own.kind is own.POSITIONAL_ONLY]
        by_name = {own.name: given[role] for own, role in roles if own.kind is not own.POSITIONAL_ONLY}
        return _counted(_called(partial(function, *by_place, **by_name), name, case.place), name, case.place)

    return list(map(counted, cases, answers))


def _all_at_once(
    function: Callable[..., Any], name: str, cases: Sequence[Case], answers: Sequence[Answer]
) -> list[tuple[float, int]]:
    return scores_from_lists(function, name, cases, partial(lists_of, cases, answers))


def scores_from_lists(
    function: Callable[..., Any], name: str, cases: Sequence[Case], arguments: Callable[[], Mapping[str, Any]]
) -> list[tuple[float, int]]:
    """Call a function in the form of TRL's rewards. Each list among the arguments has an item for each case."""
    rows = f"the {len(cases)} rows that begin with {cases[0].place}"
    try:
        scores = call_with(function, arguments())
    except (Exception, SystemExit) as error:
        raise _failure(error, name, _first_to_fail(function, cases, arguments(), error) or rows) from error
    if not isinstance(scores, list):
        raise MetricFailed(f"{name} has returned {scores!r:.80}, and not a list, for {rows}. Return a score for each.")
    if len(scores) != len(cases):
        raise MetricFailed(f"{name} has returned {len(scores)} scores for {rows}. Return one for each.")
    return [_counted(score, name, case.place) for score, case in zip(scores, cases, strict=True)]


def _first_to_fail(
    function: Callable[..., Any], cases: Sequence[Case], arguments: Mapping[str, Any], error: BaseException
) -> str | None:
    """Try the rows one at a time, to name the one that the error is about."""
    for number, case in enumerate(cases):
        alone = {key: [own[number]] if isinstance(own, list) else own for key, own in arguments.items()}
        try:
            call_with(function, alone)
        except (Exception, SystemExit) as again:
            if repr(again) == repr(error):
                return case.place
    return None


def _called(call: Callable[[], Any], name: str, place: str) -> Any:
    try:
        return call()
    except (Exception, SystemExit) as error:
        raise _failure(error, name, place) from error


def _failure(error: BaseException, name: str, place: str) -> MetricFailed:
    cause = f"{type(error).__name__}: {first_line(error)} ({raised_at(error)})"
    return MetricFailed(f"{name} failed on {place} with {cause}. Have it return a score for any reply.")


def _counted(score: Any, name: str, place: str) -> tuple[float, int]:
    if score is None:
        return 0.0, 0
    if not (isinstance(score, numbers.Real | np.bool_) and math.isfinite(score)):
        remedy = "Return a finite number, or None to leave the row out."
        raise MetricFailed(f"{name} has returned {score!r:.80} for {place}. {remedy}")
    return float(score), 1
