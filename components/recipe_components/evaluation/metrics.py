"""The metrics by name. Each gives a few numbers for a row, whose sums over any rows give its value for those."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np

from recipe_components.data.examples import BadRow
from recipe_components.evaluation import matching
from recipe_components.evaluation.cases import Answer, Case, Words
from recipe_engine.extras import import_extra

Reads = Literal["reply", "likelihood", "choices", "label"]

EXTRA = "metrics"


def mean(sums: np.ndarray) -> float:
    return float(sums[0] / sums[1]) if sums[1] else math.nan


@dataclass(frozen=True)
class Metric:
    """One way to score answers.

    Attributes:
        reads: The part of an answer that it needs.
        count: Gives each row's numbers. It raises `BadRow` for a row that no answer could be scored on.
        total: Gives the value from the sums of those. By default they are a score, and 1 if the row counts.
        bounds: Those of the value.
        module: The optional library that it needs.
        source: The code of a user's function, or else its name.
    """

    name: str
    reads: Reads
    count: Callable[[Sequence[Case], Sequence[Answer]], Sequence[Sequence[float]]]
    total: Callable[[np.ndarray], float] = mean
    bounds: tuple[float, float] = (0, 1)
    module: str | None = None
    source: str = ""

    def check(self, case: Case) -> None:
        if self.reads == "choices":
            _check_choices(case)
        elif self.reads == "likelihood" and not (case.examples or case.reply):
            raise BadRow(case.lack)
        elif self.reads == "reply" and case.request is None:
            raise BadRow(
                f"the row is running text, with no prompt for {self.name} to score a reply to. Use perplexity."
            )
        elif self.reads != "likelihood" and not self.source:
            self.count([case], [Answer()])


def _by_row(
    numbers: Callable[[Case, Answer], Sequence[float]],
) -> Callable[[Sequence[Case], Sequence[Answer]], list[Sequence[float]]]:
    return lambda cases, answers: list(map(numbers, cases, answers))


def _comparing(name: str, score: Callable[[Words, Words], float], module: str | None = None) -> Metric:
    return Metric(name, "reply", _by_row(lambda case, own: (score(own.words, case.expected()), 1)), module=module)


def _check_choices(case: Case) -> None:
    if case.request is None or len(case.choices) < 2 or not all(choice.strip() for choice in case.choices):
        raise BadRow("multiple_choice needs a prompt, and `choices`: a list of two or more texts.")
    if case.right_choice is None:
        raise BadRow(case.lack)


def _perplexity(sums: np.ndarray) -> float:
    return math.exp(min(mean(sums), 700))


@cache
def _chrf() -> Any:
    return import_extra("sacrebleu", EXTRA).CHRF()


def _chrf_counts(case: Case, answer: Answer) -> Sequence[float]:
    # sacreBLEU's own significance tests take a corpus apart with this method and the next.
    return _chrf()._extract_corpus_statistics([str(answer.words)], [[str(case.expected())]])[0]


def _chrf_total(sums: np.ndarray) -> float:
    return _chrf()._compute_score_from_stats(sums.tolist()).score


class _AnyScript:
    """rouge-score's own tokenizer drops all but a-z and 0-9. On those, this one gives the same words."""

    def __init__(self) -> None:
        unspaced = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
        pattern = rf"(?V1)[{unspaced}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{unspaced}]]+"
        self.word = import_extra("regex", EXTRA).compile(pattern)

    def tokenize(self, text: str) -> list[str]:
        return self.word.findall(text.lower())


@cache
def _rouge() -> Any:
    return import_extra("rouge_score.rouge_scorer", EXTRA).RougeScorer(["rougeL"], tokenizer=_AnyScript())


def _rouge_l(reply: Words, reference: Words) -> float:
    return _rouge().score(str(reference), str(reply))["rougeL"].fmeasure


def _is_picked(case: Case, answer: Answer) -> tuple[bool, int]:
    case.expected()
    return answer.picked == answer.right, 1


def _label_counts(case: Case, answer: Answer) -> list[float]:
    """For each label, twice whether it was rightly picked. Then how often it is the pick or the truth."""
    case.expected()
    picked, right = (np.arange(answer.label_count) == own for own in (answer.picked, answer.right))
    return [*(2.0 * (picked & right)), *(1.0 * picked + right)]


def _macro_f1(sums: np.ndarray) -> float:
    found, possible = np.split(sums, 2)
    return float(np.mean(found[possible > 0] / possible[possible > 0])) if possible.any() else math.nan


METRICS = {
    metric.name: metric
    for metric in (
        _comparing("exact_match", matching.is_exact),
        _comparing("contains", matching.contains),
        _comparing("final_number", matching.has_final_number),
        Metric("json_valid", "reply", _by_row(lambda case, own: (matching.is_json(own.words.text), 1))),
        _comparing("json_fields", matching.share_of_fields),
        _comparing("tool_name", matching.has_same_tools),
        _comparing("tool_call", matching.has_same_calls),
        Metric("multiple_choice", "choices", _by_row(_is_picked)),
        Metric(
            "perplexity",
            "likelihood",
            _by_row(lambda case, own: (own.loss, own.label_tokens)),
            _perplexity,
            (1, math.inf),
        ),
        Metric("chrf", "reply", _by_row(_chrf_counts), _chrf_total, (0, 100), "sacrebleu"),
        _comparing("rouge_l", _rouge_l, "rouge_score"),
        Metric("accuracy", "label", _by_row(_is_picked)),
        Metric("f1", "label", _by_row(_label_counts), _macro_f1),
    )
}


def usual_metrics(cases: Sequence[Case], is_classifier: bool) -> list[Metric]:
    """Choose the metrics that suit the rows."""
    references = [case.reference for case in cases if case.reference]
    if is_classifier:
        names = ["accuracy", "f1"]
    elif all(case.request is None for case in cases):
        names = ["perplexity"]
    elif all(case.choices for case in cases):
        names = ["multiple_choice"]
    elif any(own.calls for own in references):
        names = ["tool_call", "tool_name", "exact_match"]
    elif references and all(matching.is_json_object(own.text) for own in references):
        names = ["exact_match", "json_valid", "json_fields"]
    elif references and all("####" in own.text and matching.final_number(own.text) is not None for own in references):
        names = ["final_number"]
    else:
        names = ["exact_match", "contains"]
    return [METRICS[name] for name in names]
