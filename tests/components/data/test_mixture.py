"""Several data sets as one."""

from collections import Counter
from fractions import Fraction

import pytest
import torch
from transformers import AutoModelForCausalLM

from recipe_components.data import Mixture, PackedLoader
from recipe_components.data.interleaving import Interleaving
from recipe_engine import RecipeError, load_recipe
from recipe_engine.protocols import Span
from tests.helpers import assert_same_run, gradients_of, mixture

# They begin alike, so that the objective sorts them to share that.
ROWS = {"a": [[9, 9, 9, 20 - n, *range(30, 31 + n)] for n in range(6)], "b": [[9, 9, 9, 17, 5], [8, 9, 6]]}
MEMBERS = {name: {"_target_": "tests.parts.Rows", "rows": rows} for name, rows in ROWS.items()}


def epochs_of(recipe, count, shuffle=True, **options):
    members = {name: [{"input_ids": [ord(name), n]} for n in range(size)] for name, size in (("a", 12), ("b", 2))}
    loader = PackedLoader(Mixture(load_recipe(recipe), members, **options), 0, True, shuffle, collate_fn=list)
    batches = loader.read(Span(epoch, 0, len(loader)) for epoch in range(1, count + 1))
    return [[(chr(item["input_ids"][0]), item["input_ids"][1]) for item in batch] for batch in batches]


@pytest.mark.parametrize(
    ("rule", "order"), [("repeat", "abaaba" * 3), ("stop", "abaaba"), ("drop", "abaaba" + "a" * 8)]
)
def test_the_rule_for_a_set_that_runs_out(recipe, rule, order):
    epochs = epochs_of(recipe, 3, weights={"a": 2, "b": 1}, when_exhausted=rule)
    assert ["".join(name for name, _ in epoch) for epoch in epochs] == [order] * 3
    for name, size in (("a", 12), ("b", 2)):
        drawn = [number for epoch in epochs for own, number in epoch if own == name]
        passes = [drawn[start : start + size] for start in range(0, len(drawn), size)]
        assert all(sorted(own) == list(range(size)) for own in passes)
        assert name == "b" or len({tuple(own) for own in [*passes, range(size)]}) == len(passes) + 1


def test_without_weights_an_epoch_has_every_example_once(recipe):
    (epoch,) = epochs_of(recipe, 1, shuffle=False)
    assert sorted(epoch) == [*(("a", n) for n in range(12)), ("b", 0), ("b", 1)]


@pytest.mark.parametrize("rule", ["repeat", "stop", "drop"])
def test_any_stretch_is_that_of_all_turns_sorted_by_their_time(rule):
    weights = [8, 1, 2, 5]
    ours = Interleaving([37, 5, 90, 11], weights, rule)
    turns = [(member, turn) for member, count in enumerate(ours.turns) for turn in range(count)]
    expected = sorted(turns, key=lambda pair: Fraction(2 * pair[1] + 1, weights[pair[0]]))
    assert all(list(ours.between(start, start + 3)) == expected[start : start + 3] for start in range(len(turns)))


def test_the_shares_hold_deep_in_a_huge_epoch():
    drawn = Interleaving([10**9, 1000, 10**6], [0.01, 0.69, 0.3], "repeat").between(7 * 10**10, 7 * 10**10 + 1000)
    assert Counter(member for member, _ in drawn) == pytest.approx({0: 10, 1: 690, 2: 300}, abs=1)


@pytest.mark.parametrize(
    "more", [{}, {"objective": {"chunked_logits": False, "attention_per_example": False}}], ids=["shortcuts", "plain"]
)
def test_loss_weights_and_the_metrics_of_each_set_are_those_of_a_plain_loop(train, saved_model, more):
    ours = train(
        dataset=mixture(MEMBERS, weights={"a": 1, "b": 1}, loss_weights={"b": 0.25}),
        validation_dataset=mixture(MEMBERS),
        step_scheduler={"global_batch_size": 6, "local_batch_size": 4, "max_steps": 2},
        **more,
    )
    model = AutoModelForCausalLM.from_pretrained(saved_model())

    def summed(rows):
        return sum(
            model(row, labels=row).loss * (row.numel() - 1) for row in map(torch.tensor, ([own] for own in rows))
        )

    drawn, first = {"a": ROWS["a"][:3], "b": [*ROWS["b"], ROWS["b"][0]]}, ours.training[0]
    counts = {name: sum(len(row) - 1 for row in rows) for name, rows in drawn.items()}
    loss = (summed(drawn["a"]) + 0.25 * summed(drawn["b"])) / sum(counts.values())
    loss.backward()
    torch.testing.assert_close(ours.gradients[0], gradients_of(model))
    assert first["loss"] == pytest.approx(loss.item())
    for line, rows in ((first, drawn), (ours.validation[0], ROWS)):
        for name, own in rows.items():
            taught = sum(len(row) - 1 for row in own)
            expected = {
                "loss": summed(own).item() / taught,
                "num_label_tokens": taught,
                "num_tokens": taught + len(own),
            }
            expected |= {"num_examples": len(own), "num_epochs": len(own) / len(ROWS[name]), "num_padding_tokens": 0}
            assert {key: line[f"data/{name}/{key}"] for key in expected} == pytest.approx(expected)
    assert [(line["data/a/epochs"], line["data/b/epochs"]) for line in ours.training] == [(0.5, 1.5), (1, 3)]


def test_images_and_padding_are_counted_for_the_set_that_has_them(train, seeing):
    members = {"pictures": seeing("llava")["dataset"] | {"max_rows": 1}, "words": MEMBERS["b"]}
    (line,) = train(
        **seeing("llava") | {"dataset": mixture(members)}, step_scheduler={"local_batch_size": 3, "max_steps": 1}
    ).training
    assert (line["data/pictures/num_images"], line["data/words/num_images"]) == (1, 0)
    assert line["data/pictures/num_padding_tokens"] == 0
    assert line["data/words/num_padding_tokens"] == 2 * line["data/pictures/num_tokens"] - 8


@pytest.mark.parametrize("loader", [{}, {"pack_length": 100}], ids=["examples", "packs"])
def test_a_ramped_mixture_resumes_exactly_with_a_file_moved(long_run, recipe, loader, tmp_path):
    def settings(path):
        chat = {"_target_": "recipe_components.data.ChatDataset", "path": path, "validation_fraction": 0.3}
        return {
            "dataset": mixture(MEMBERS | {"chat": chat}, weights={"a": 1, "b": 1, "chat": 2}, loss_weights={"a": 2}),
            "step_scheduler__batch_size_ramp": {"start": 1, "increment": 1, "samples": 6},
            "lr_scheduler__end_wd": 0.5,
            "dataloader": loader,
        }

    original = recipe.with_name("rows.jsonl")
    (tmp_path / "moved.jsonl").write_bytes(original.read_bytes())
    long_run(output_dir="run", step_scheduler__max_steps_this_run=3, **settings(original))
    resumed, unbroken = long_run(output_dir="run", **settings("moved.jsonl")), long_run(**settings(original))
    assert_same_run(resumed, unbroken)
    assert resumed.training[-1]["data/chat/epochs"] == unbroken.training[-1]["data/chat/epochs"] > 0
    assert resumed.validation_held_out[-1]["data/chat/num_examples"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"a": 1}}, "lacks b"),
        ({"weights": {"a": 1, "b": 0}}, "weights.b must be greater than 0"),
        ({"loss_weights": {"c": 1}}, "loss_weights.c is not one of the datasets"),
        ({"datasets": {"a": {"path": "rows.jsonl"}}}, "datasets.a needs a _target_"),
        ({"datasets": {"a/b": MEMBERS["a"]}}, "only letters"),
        (
            {"datasets": {"a": {"_target_": "recipe_components.data.ChatDataset", "path": ".", "on_long_row": "drop"}}},
            "datasets.a.on_long_row has no effect",
        ),
    ],
)
def test_check_refuses_what_cannot_work(recipe, options, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(recipe, {"dataset": mixture(MEMBERS) | options})
