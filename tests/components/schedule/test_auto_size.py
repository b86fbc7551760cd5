"""`local_batch_size: auto`, against cuts found by trying all of them, and runs with a size that is set."""

import json
import random
from itertools import combinations, pairwise

import pytest

from recipe_components.schedule import StepScheduler, auto_size
from recipe_components.schedule.microbatches import FillerSpan, by_tokens, shares_of
from recipe_components.swap import budget
from recipe_engine import Callback, RecipeError, Span, load_recipe
from tests.helpers import assert_identical, assert_same_gradients, later, swap_of, target

AUTO = {"step_scheduler__local_batch_size": "auto"}
# Each example has 64 tokens, so a step of 16 has 1,024.
EVEN = {
    "dataset": target("recipe_components.data.RandomTokens", vocab_size=259, sequence_length=63),
    "step_scheduler": {"global_batch_size": 16, "local_batch_size": "auto", "max_steps": 2},
}


class Sizes(Callback):
    def on_start(self, run):
        Sizes.seen = []

    def before_step(self, run):
        Sizes.seen.append([len(batch["example_lengths"]) for batch in run.batches])


WATCHED = {"callbacks__sizes": {"_target_": Sizes}}


def best_cut(lengths, limit):
    """The fewest parts that keep the limit, and the least that the largest of so many can be."""
    for count in range(1, len(lengths) + 1):
        cuts = ([*pairwise((0, *inner, len(lengths)))] for inner in combinations(range(1, len(lengths)), count - 1))
        sizes = [max((sum(lengths[a:b]) for a, b in cut if b - a > 1), default=0) for cut in cuts]
        if min(sizes) <= limit:
            return count, min(sizes)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_micro_batches_are_as_few_and_as_even_as_can_be_and_every_rank_has_as_many(ranks):
    chance = random.Random(ranks)
    for _ in range(200):
        lengths = [chance.choice((1, 5, 20, 40, 70, 150)) for _ in range(chance.randint(1, 9))]
        shares = shares_of(Span(1, 10, 10 + len(lengths)), ranks)
        cuts = [by_tokens(shares, rank, lengths, 100) for rank in range(ranks)]
        real = [span for cut in cuts for span in cut if not isinstance(span, FillerSpan)]
        assert [at - 10 for span in real for at in range(span.start, span.stop)] == list(range(len(lengths)))
        best = [best_cut(lengths[own.start - 10 : own.stop - 10], 100) for own in shares if own.stop > own.start]
        assert {len(cut) for cut in cuts} == {max(count for count, _ in best)}
        shared = [sum(lengths[span.start - 10 : span.stop - 10]) for span in real if span.stop - span.start > 1]
        assert max(shared, default=0) <= max(largest for _, largest in best)


def test_by_default_a_step_of_short_examples_is_one_micro_batch(train, recipe):
    assert load_recipe(recipe).specs["step_scheduler"].defaults["local_batch_size"] == "auto"
    ours = train(**AUTO, **WATCHED)
    assert Sizes.seen == [[4], [3], [4]]
    assert_identical(ours.weights, train(step_scheduler__local_batch_size=4).weights)
    assert_same_gradients(ours.gradients[0], train(step_scheduler__local_batch_size=1).gradients[0])


def test_the_choice_is_printed_by_the_run_and_by_the_plan(cli, recipe):
    words = [recipe, "device=cpu", "step_scheduler.local_batch_size=auto"]
    for result in (cli(*words, "output_dir=run"), cli("plan", *words)):
        assert "in micro-batches of up to 2,048 tokens (auto)" in result.out + result.err


def test_a_number_of_tokens_can_be_set_and_validation_follows_it(train):
    ours = train(
        **EVEN,
        **WATCHED,
        step_scheduler__local_batch_tokens=400,
        validation_dataset=EVEN["dataset"] | {"num_examples": 9},
    )
    assert Sizes.seen == [[6, 6, 4]] * 2
    spans = ours.run.step_scheduler.validation_spans(
        "validation_dataset", ours.run.validation_dataloaders["validation_dataset"]
    )
    assert [span.stop for span in spans] == [5, 9]


def test_a_small_device_gets_smaller_micro_batches_and_a_resume_on_a_large_one_keeps_them(train, monkeypatch, caplog):
    settings = EVEN | WATCHED | {"model__config__attention_dropout": 0.1, "device": "cpu"}
    with monkeypatch.context() as patch:
        patch.setattr(auto_size, "total_bytes", lambda mesh: 12 * 2**20)
        unbroken = train(**settings)
        assert Sizes.seen == [[4] * 4] * 2
        train(**settings, output_dir="run", step_scheduler__max_steps_this_run=1)
    assert_identical(train(**settings, output_dir="run").weights, unbroken.weights)
    assert "before the resume, and now" not in caplog.text


def test_a_resume_that_has_to_lower_the_size_says_so(train, monkeypatch, caplog):
    train(**EVEN, device="cpu", output_dir="run", step_scheduler__max_steps_this_run=1)
    monkeypatch.setattr(auto_size, "total_bytes", lambda mesh: 12 * 2**20)
    train(**EVEN, device="cpu", output_dir="run")
    assert "had up to 2,048 tokens before the resume, and now have up to 256 tokens" in caplog.text


@pytest.fixture
def small_program(monkeypatch):
    monkeypatch.setattr(budget, "bytes_in_use", lambda device: 0)
    monkeypatch.setattr(budget, "RESERVE_BYTES", 0)


def test_a_budget_lowers_the_size_only_if_nothing_else_fits(train, small_program, caplog):
    caplog.set_level("INFO")
    settings = EVEN | WATCHED | {"peft": True, "model__config__attention_dropout": 0.1, "device": "cpu"}
    resident = train(**settings)
    ample = train(**settings, swap__memory="8MiB")
    assert_identical(ample.weights, resident.weights)
    assert swap_of(ample).plan.recomputed == 4 and "local_batch_tokens" not in caplog.text
    tight = train(**settings, swap__memory="2MiB")
    tokens = tight.run.step_scheduler.auto.tokens
    assert 64 < tokens < 1024 and Sizes.seen[0][0] == tokens // 64
    assert f"add --step_scheduler.local_batch_tokens {tokens}" in caplog.text
    assert_identical(tight.weights, train(**settings, step_scheduler__local_batch_tokens=tokens).weights)
    with pytest.raises(RecipeError, match="the smallest that can work"):
        train(**settings, swap__memory="2MiB", step_scheduler__local_batch_tokens=2 * tokens)


def test_a_plan_lowers_the_size_to_fit_a_budget(cli, recipe, monkeypatch):
    monkeypatch.setattr("recipe_components.planning.needs.bytes_in_use", lambda device: 0)
    monkeypatch.setattr("recipe_components.planning.memory.RESERVE_BYTES", 0)
    words = [f"{key}={json.dumps(value)}" for key, value in EVEN.items()]
    plan = json.loads(cli("plan", recipe, *words, "device=cpu", "peft=true", "swap.memory=2MiB", "--json").out)
    assert plan["fits"] and 64 < plan["largest_micro_batch"] < 1024 and "to fit swap.memory" in plan["auto_batch_size"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"optimizer": target("recipe_components.optim.GradientRelease", inner=later("torch.optim.SGD"))}, "release"),
        ({"objective__attention_per_example": False}, "padded"),
        ({"dataloader__collate_fn": later("recipe_components.data.loader.packed")}, "padded"),
    ],
)
def test_where_more_would_change_the_result_or_be_padded_each_example_goes_alone(train, settings, reason):
    ours = train(**AUTO, **WATCHED, **settings)
    assert Sizes.seen[0] == [1] * 4 and reason in str(ours.run.step_scheduler.auto)
    with pytest.raises(RecipeError, match=f"local_batch_tokens cannot be used, because .*{reason}"):
        train(**AUTO, **settings, step_scheduler__local_batch_tokens=100)


def test_a_run_with_filled_micro_batches_resumes_exactly_under_swap(long_run):
    sized = AUTO | {"step_scheduler__local_batch_tokens": 150}
    long_run(**sized, output_dir="run", step_scheduler__max_steps_this_run=3)
    assert_identical(long_run(**sized, output_dir="run", swap=True).weights, long_run(**sized).weights)


def test_a_state_of_the_first_release_goes_on_one_example_at_a_time(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StepScheduler, "state_dict", lambda self: {"step": self.step, "last_validated": 0})
        train(step_scheduler__local_batch_size=1, output_dir="run", step_scheduler__max_steps_this_run=1)
    train(**AUTO, **WATCHED, output_dir="run")
    assert Sizes.seen == [[1] * 3, [1] * 4]
