"""The harness's scores under our names, with intervals from its examples, in the shape of any other evaluation."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any

import numpy as np

from recipe_components.evaluation import intervals
from recipe_components.evaluation.exam import as_data
from recipe_components.evaluation.metrics import Metric

# A score that is no mean, such as BLEU, takes a pass over the examples for each part that the jackknife leaves out.
_MOST_PARTS = 20
_BOUNDS: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("perplexity", "word_perplexity", "byte_perplexity"), (1, math.inf)),
    **dict.fromkeys(("bits_per_byte", "ter"), (0, math.inf)),
    **dict.fromkeys(("bleu", "chrf"), (0, 100)),
}

Results = Mapping[str, Any]


@dataclass(frozen=True)
class _Score:
    """One metric, under one filter, of a task or of a group's tasks."""

    owner: str
    metric: str
    filter: str
    aggregations: Mapping[str, Callable[[list[Any]], float]]
    is_weighted_by_size: bool = True

    @property
    def name(self) -> str:
        return f"{self.owner}/{_short_name(self.metric, self.filter)}"

    def value_in(self, results: Results) -> float:
        return float(results["results"][self.owner].get(f"{self.metric},{self.filter}", math.nan))

    def items_in(self, results: Results) -> list[tuple[str, Any]]:
        """List each example's task and its item, which is None if the task has given it none for this metric."""
        samples = ((task, sample) for task in self.aggregations for sample in results["samples"][task])
        return [(task, sample.get(self.metric)) for task, sample in samples if sample["filter"] == self.filter]


def outcome_of(loaded: Mapping[str, Any], results: Results, base: Results | None) -> dict[str, Any]:
    """Sum the results up as plain data, which is what `eval --json` prints."""
    sides = [results, base] if base else [results]
    estimates: list[dict[str, intervals.Estimate]] = [{} for _ in sides]
    differences, lower_is_better = {}, {}
    for score in _scores(loaded, results):
        metric, counts = _as_counts(score, [score.items_in(side) for side in sides])
        values = [score.value_in(side) for side in sides]
        for own, value, numbers in zip(estimates, values, counts, strict=True):
            own[score.name] = intervals.estimate(metric, numbers)._replace(value=value)
        if base:
            differences[score.name] = intervals.difference(metric, *counts)._replace(value=values[0] - values[1])
            if (is_higher := results["higher_is_better"].get(score.owner, {}).get(score.metric)) is not None:
                lower_is_better[score.name] = not is_higher
    summed_up = [as_data(own) | _cut_off(side) for own, side in zip(estimates, sides, strict=True)]
    tasks = {
        name: {"examples": results["n-samples"][name]["effective"], "num_fewshot": results["n-shot"][name]}
        for name in loaded["tasks"]
    }
    outcome = {"examples": sum(task["examples"] for task in tasks.values()), **summed_up[0], "tasks": tasks}
    if base:
        outcome |= {"base": summed_up[1], "difference": as_data(differences) | {"lower_is_better": lower_is_better}}
    return outcome


def _cut_off(results: Results) -> dict[str, int]:
    return {} if results["cut_off"] is None else {"cut_off": results["cut_off"]}


def _short_name(metric: str, filter_name: str) -> str:
    return metric if filter_name == "none" else f"{metric},{filter_name}"


def _scores(loaded: Mapping[str, Any], results: Results) -> Iterator[_Score]:
    from lm_eval.api.metrics import mean

    for owner, own in (*loaded["groups"].items(), *loaded["tasks"].items()):
        is_group = owner not in loaded["tasks"]
        tasks = own.get_all_tasks() if is_group else [own]
        unweighted = (
            [how.metric for how in own.aggregate_metric_list or () if not how.weight_by_size] if is_group else []
        )
        for key, value in results["results"].get(owner, {}).items():
            metric, comma, filter_name = key.partition(",")
            if comma and isinstance(value, Real) and not metric.endswith("_stderr"):
                members = [task for task in tasks if key in results["results"][task.task_name]]
                aggregations = {task.task_name: task.aggregation().get(metric, mean) for task in members}
                yield _Score(owner, metric, filter_name, aggregations, metric not in unweighted)


def _as_counts(score: _Score, sides: Sequence[Sequence[tuple[str, Any]]]) -> tuple[Metric, list[np.ndarray]]:
    """Express a score as a `Metric` of sums over rows, with each model's rows, which is what the intervals work on."""
    from lm_eval.api.metrics import mean

    items = [item for side in sides for _, item in side if item is not None]
    are_means = set(score.aggregations.values()) == {mean} and all(np.isscalar(item) for item in items)
    bounds = (0.0, 1.0) if are_means and all(item in (0, 1) for item in items) else (-math.inf, math.inf)
    bounds = _BOUNDS.get(score.metric, bounds)
    if are_means and score.is_weighted_by_size:
        rows = [[(0, 0) if item is None else (item, 1) for _, item in side] for side in sides]
        return Metric(score.name, "reply", _unused, bounds=bounds), [np.array(own, float) for own in rows]
    # Here a row is a part of one model's examples, and its numbers only mark which part that is.
    parts = min(len(sides[0]), _MOST_PARTS)

    @cache
    def total_of(marks: tuple[float, ...]) -> float:
        kept = [pair for at, side in enumerate(sides) for n, pair in enumerate(side) if marks[at * parts + n % parts]]
        return _aggregated(score, kept)

    metric = Metric(score.name, "reply", _unused, lambda marks: total_of(tuple(marks)), bounds)
    return metric, np.split(np.eye(parts * len(sides)), len(sides))


def _aggregated(score: _Score, items: Sequence[tuple[str, Any]]) -> float:
    by_task: dict[str, list[Any]] = {}
    for task, item in (pair for pair in items if pair[1] is not None):
        by_task.setdefault(task, []).append(item)
    try:
        values = [score.aggregations[task](own) for task, own in by_task.items()]
        return float(
            np.average(values, weights=list(map(len, by_task.values())) if score.is_weighted_by_size else None)
        )
    except Exception:  # A task's own function may work only on all of its examples. Then there is no interval.
        return math.nan


def _unused(*arguments: Any) -> Any:
    raise AssertionError("The harness has scored the examples already.")


def sample_rows(results: Results, base: Results | None) -> list[dict[str, Any]]:
    """Return a row for each example, with the base's responses and scores under `base`."""
    rows = _rows(results)
    for key, own in _rows(base).items() if base else ():
        rows[key]["base"] = {name: own[name] for name in ("responses", "scores")}
    return list(rows.values())


def _rows(results: Results) -> dict[tuple[str, int], dict[str, Any]]:
    rows: dict[tuple[str, int], dict[str, Any]] = {}
    for task, sample in ((task, sample) for task, samples in results["samples"].items() for sample in samples):
        row = {"task": task, "doc_id": sample["doc_id"], "doc": sample["doc"], "prompt": sample["arguments"][0][0]}
        responses = [response for repeats in sample["resps"] for response in repeats]
        row = rows.setdefault((task, sample["doc_id"]), row | {"target": sample["target"], "responses": responses})
        items = {_short_name(name, sample["filter"]): sample[name] for name in sample["metrics"]}
        scores = {name: item.item() if isinstance(item, np.generic) else item for name, item in items.items()}
        row["scores"] = row.get("scores", {}) | scores
    return rows
