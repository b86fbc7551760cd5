"""Each metric and its interval, against values that are worked out separately."""

import itertools

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats

from recipe_components.evaluation.cases import Answer, Case, Words
from recipe_components.evaluation.intervals import difference, estimate
from recipe_components.evaluation.metrics import METRICS
from recipe_components.evaluation.own_metrics import MetricFailed, metrics_named

EXACT = METRICS["exact_match"]


def counts_of(metric, pairs):
    words = [[own if isinstance(own, Words) else Words(own) for own in pair] for pair in pairs]
    cases = [Case({"id": at}, f"rows:{at + 1}", "Why?", reference=own[1]) for at, own in enumerate(words)]
    answers = [Answer(own[0].text, own[0]) for own in words]
    return np.array(metric.count(cases, answers), float)


def value_of(name, pairs):
    return METRICS[name].total(counts_of(METRICS[name], pairs).sum(0))


def calls(*pairs):
    return Words("", [{"name": name, "arguments": arguments} for name, arguments in pairs])


def scored(values):
    return np.array([(value, 1) for value in values], float)


@pytest.mark.parametrize(
    ("name", "reply", "reference", "score"),
    [
        ("exact_match", "cafe\u0301", "café", 1),
        ("exact_match", "Paris", "paris", 0),
        ("exact_match", calls(("a", {})), calls(("b", {})), 0),
        ("contains", "It is  NEW\nyork.", "New York", 1),
        ("contains", "I know", "no", 0),
        ("contains", "15, 5.5 or 50", "5", 0),
        ("contains", "It is 5.", "5", 1),
        ("contains", "答案是北京市", "北京", 1),
        ("final_number", "2 + 3 = 5, so $1,200.00.", "It is 7 times that.\n#### 1200", 1),
        ("final_number", "#### 41 apples in 3 bags", "41", 1),
        ("final_number", r"\boxed{\frac{1}{2}} of 8", "0.5", 1),
        ("final_number", "pages 3-5", "-5", 0),
        ("final_number", "it fell to -$5", "-5", 1),
        ("final_number", "1,2,3", "3", 1),
        ("final_number", "#### Step 2: total\n#### 3. Add\nIt is 18.\n####", "18", 1),
        ("final_number", r"\boxed{1,\!000} or \boxed{10\,000}", "10000", 1),
        ("final_number", r"\boxed{\frac{-1}{2}}", "-5e-1", 1),
        ("contains", "-5 or 1/5", "5", 0),
        ("contains", "pages 3-5", "5", 1),
        ("final_number", "no idea", "0", 0),
        ("final_number", "9" * 9000, "9", 0),
        ("json_valid", '{"a": [1]}', "", 1),
        ("json_valid", '{"a": NaN}', "", 0),
        ("json_valid", '```json\n{"a": 1}\n```', "", 0),
        ("json_valid", "[" * 100_000, "", 0),
        (
            "json_fields",
            '{"b": {"c": 2.0, "d": 1}, "a": "1", "z": 0}',
            '{"a": 1, "b": {"c": 2, "d": true}, "e": null}',
            1 / 4,
        ),
        ("json_fields", "no", '{"a": 1}', 0),
        ("tool_call", calls(("a", {"x": 1, "y": 2}), ("b", {})), calls(("b", {}), ("a", {"y": 2.0, "x": 1})), 1),
        ("tool_call", calls(("a", {"x": "1"})), calls(("a", {"x": 1})), 0),
        ("tool_name", calls(("a", {"x": "1"})), calls(("a", {"x": 1})), 1),
        ("tool_name", calls(("a", {})), "No tool is needed.", 0),
        ("rouge_l", "кошка сидит дома", "кошка дома", 0.8),
        ("rouge_l", "我爱你", "我恨你", 2 / 3),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_reply_gets_the_score_that_a_person_would_give(name, reply, reference, score):
    assert value_of(name, [(reply, reference)]) == pytest.approx(score)


def test_chrf_and_rouge_are_those_of_their_libraries():
    pairs = [("The cat, it sat.", "The cat sat on the mat."), ("", "Nothing"), ("a_b 12 dogs bark", "Dogs bark a lot")]
    replies, references = zip(*pairs, strict=True)
    assert value_of("chrf", pairs) == pytest.approx(sacrebleu.corpus_chrf(replies, [references]).score)
    by_row = [RougeScorer(["rougeL"]).score(reference, reply)["rougeL"].fmeasure for reply, reference in pairs]
    assert value_of("rouge_l", pairs) == pytest.approx(np.mean(by_row))


def test_f1_is_the_mean_over_the_labels_that_occur():
    answers = [Answer(picked=picked, right=right, label_count=4) for picked, right in [(0, 0), (0, 1), (1, 1), (2, 1)]]
    counts = np.array(METRICS["f1"].count([Case({}, "", reference=Words("a"))] * 4, answers))
    assert METRICS["f1"].total(counts.sum(0)) == pytest.approx((2 / 3 + 2 / 4 + 0) / 3)


@pytest.mark.parametrize(("right", "rows"), [(5, 8), (0, 8), (24, 24), (1, 1)])
def test_right_or_wrong_has_wilsons_interval(right, rows):
    expected = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert estimate(EXACT, scored([1] * right + [0] * (rows - right))) == pytest.approx((right / rows, *expected))


def test_other_means_and_their_differences_have_students_interval():
    ours, base = np.random.default_rng(0).uniform(0.3, 0.7, (2, 9))
    assert estimate(EXACT, scored(ours))[1:] == pytest.approx(stats.ttest_1samp(ours, 0).confidence_interval())
    paired = stats.ttest_rel(ours, base).confidence_interval()
    assert difference(EXACT, scored(ours), scored(base))[1:] == pytest.approx(paired)
    assert estimate(EXACT, scored([0.5] * 3)).low < 0.3


def test_a_gain_is_never_claimed_where_the_exact_test_sees_noise():
    for won, lost, same in itertools.product(range(12), range(4), (1, 30)):
        ours, base = scored([1] * won + [0] * lost + [1] * same), scored([0] * won + [1] * lost + [1] * same)
        value, low, high = difference(EXACT, ours, base)
        chance = stats.binomtest(won, won + lost).pvalue if won + lost else 1
        assert low <= value <= high and value == pytest.approx((won - lost) / len(ours))
        assert low <= 0 <= high if chance > 0.05 else low > 0 or chance > 0.02, (won, lost, same)


def by_place(a, b, c):
    return len(a) + 10 * len(b) + 100 * c["id"]


def by_name(row, *, prompt, completion, weight=1):
    return None if row["id"] else weight * (completion + prompt == "xWhy?")


def as_a_reward(completions, id, **others):
    return [len(text) + number for text, number in zip(completions, id, strict=True)]


@pytest.mark.parametrize(
    ("function", "value"),
    [(by_place, (31 + 112) / 2), (by_name, 1), (as_a_reward, 2), (lambda y_true, y_pred: len(y_true), 2)],
)
def test_a_users_function_gets_what_it_asks_for(function, value):
    (metric,) = metrics_named([function], is_classifier=False)
    assert estimate(metric, counts_of(metric, [("x", "yyy"), ("xx", "y")])).value == value


@pytest.mark.parametrize(
    ("function", "words"),
    [(lambda reply: 1 / 0, "failed on rows:1 with ZeroDivisionError"), (lambda reply: "1", "returned '1' for rows:1")],
)
def test_a_users_function_that_gives_no_score_is_named_with_the_row(function, words):
    with pytest.raises(MetricFailed, match=words):
        counts_of(*metrics_named([function], is_classifier=False), [("x", "y")])
