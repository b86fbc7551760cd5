"""`evaluators` and the count of leaked prompts, in a run."""

import json
import math
from pathlib import Path

import pytest

from recipe_engine import RecipeError, load_recipe
from tests.helpers import assert_identical, chat, kept_steps, mixture, read_jsonl, write_jsonl

EVERY_STEP = {"val_every_steps": 1, "max_steps": 5}


@pytest.fixture
def task(asked):
    return {"path": str(asked), "metrics": ["chrf", "perplexity"], "max_new_tokens": 3, "temperature": 1.0}


def scripted_scores(*scores):
    """An evaluator of one row, whose metric gives these in turn."""
    Path("turns.py").write_text(f"scores = iter({scores})\n\n\ndef score(reply):\n    return 1 / next(scores)\n")
    return {"metrics": ["turns.py:score"], "max_rows": 1, "max_new_tokens": 1}


def test_scores_and_replies_are_logged_whenever_validation_is(learned, saved_model, stock_replies):
    logged, validation = (read_jsonl(learned / f"{name}.jsonl") for name in ("evaluation_task", "validation"))
    assert [(line["step"], line["exact_match"], line["cut_off"]) for line in logged[::2]] == [(0, 0, 4), (70, 0.5, 0)]
    assert [math.log(line["perplexity"]) for line in logged] == pytest.approx([own["val_loss"] for own in validation])
    for step, model in ((0, saved_model()), (70, learned / "model")):
        kept = read_jsonl(learned / f"evaluations/task/step_{step:06d}.jsonl")
        assert [line["completion"] for line in kept] == stock_replies(model)
    assert json.loads((learned / "summary.json").read_text())["metrics"]["task/exact_match"] == 0.5


@pytest.mark.parametrize(
    "options",
    [
        {"transforms__noise": {"_target_": "recipe_components.adapters.NEFTune"}, "activation_checkpointing": True},
        {"peft": {"rank": 2, "dropout": 0.2}, "swap": {"prefetch": 1}, "precision": "bf16"},
        {"architecture": "deepseek_v3", "callbacks__expert_load": {"bias_update_rate": 0.02}},
    ],
)
def test_the_training_is_the_same_bit_for_bit(long_run, task, options):
    options |= {"step_scheduler__max_steps": 3}
    evaluated, plain = long_run(evaluators={"task": task}, **options), long_run(**options)
    assert len(evaluated.evaluation_task) == 3
    assert_identical(evaluated.weights, plain.weights)


def test_a_resumed_run_still_compares_with_step_0(long_run, task, capsys):
    unbroken = long_run(evaluators={"task": task})
    with pytest.raises(ZeroDivisionError):
        long_run(evaluators={"task": task}, output_dir="broken", callbacks__raise__step=5)
    resumed = long_run(evaluators={"task": task}, output_dir="broken")
    assert resumed.summary["evaluations"] == unbroken.summary["evaluations"]
    first, *_, last = (line["perplexity"] for line in resumed.evaluation_task)
    assert [line["step"] for line in resumed.evaluation_task] == [0, 2, 4, 6]
    assert f"perplexity: {first:.4g} -> {last:.4g}" in capsys.readouterr().out.rpartition("Finished")[2]


def test_a_metric_picks_the_best_step_and_stops_the_run_and_higher_is_better(train, asked, cli):
    run = train(
        evaluators={"own": {"path": asked} | scripted_scores(4, 2, 8, 5, 1)},
        step_scheduler=EVERY_STEP,
        checkpoint={"keep_last": 1, "keep_best": 1, "best_metric": "own/score"},
        callbacks__early_stopping={"metric": "own/score", "patience": 2},
    )
    assert (run.summary["step"], run.summary["best_checkpoint"]) == (3, "checkpoints/step_000001")
    assert kept_steps(run.folder) == [1, 3]
    Path("turns.py").unlink()
    assert cli("export", run.folder, "--step", "best", "--to", "best").status == 0
    assert json.loads(Path("best/recipe_run.json").read_text())["step"] == 1
    assert f"Its evaluators read {asked}" in cli("eval", run.folder).err


def test_a_users_function_that_fails_later_costs_a_score_and_not_the_run(train, asked, caplog):
    run = train(evaluators={"own": {"path": asked} | scripted_scores(1, 0, 2, 2)}, step_scheduler__val_every_steps=1)
    assert [line["score"] for line in run.evaluation_own] == [1, None, 0.5, 0.5]
    assert "has no score at step 1" in caplog.text and "ZeroDivisionError" in caplog.text


def test_scores_on_other_rows_do_not_keep_a_checkpoint(long_run, recipe, task, caplog):
    best = {"output_dir": "run", "checkpoint": {"keep_last": 1, "keep_best": 1, "best_metric": "task/perplexity"}}
    easy = task | {"path": str(recipe.with_name("rows.jsonl"))}
    long_run(evaluators={"task": easy}, step_scheduler__max_steps_this_run=2, **best)
    run = long_run(evaluators={"task": task}, **best)
    before, *later = [line["perplexity"] for line in run.evaluation_task[1:]]
    assert before < min(later) and run.summary["best_checkpoint"] != "checkpoints/step_000002"
    assert "evaluators.task has changed" in caplog.text and run.summary["evaluations"]["task"]["base_step"] == 4


def test_a_resume_compares_only_the_metrics_that_are_still_the_same(long_run, task):
    def leg(score, metrics, **more):
        Path("own.py").write_text(f"def score(reply):\n    return {score}\n")
        return long_run(evaluators={"task": task | {"metrics": metrics}}, output_dir="run", **more)

    first = leg(1, ["perplexity", "own.py:score"], step_scheduler__max_steps_this_run=2).evaluation_task[0]
    outcome = leg(0.25, ["perplexity", "own.py:score", "chrf"]).summary["evaluations"]["task"]
    assert outcome["base"]["metrics"] == {"perplexity": first["perplexity"], "score": None, "chrf": None}
    assert outcome["difference"]["metrics"]["score"] is None


def test_validation_rows_that_are_too_long_for_the_model_do_not_stop_a_run(train, caplog):
    rows = [{"question": "q", "answer": "a" * 1100}, {"question": "q", "answer": "a"}]
    long = [{"messages": chat("q", "a", "q" * 1100, "a")}]
    validation = {"validation_dataset__max_length": 64, "step_scheduler__max_steps": 1}
    run = train("gpt2", validation_dataset__rows=rows, evaluators__task={"metrics": ["perplexity"]}, **validation)
    assert run.summary["evaluations"]["task"]["examples"] == 1
    train("gpt2", validation_dataset__rows=long, evaluators__task={}, **validation)
    assert "An evaluator is left out" in caplog.text


def test_a_loss_cannot_pick_the_best_step_with_only_an_evaluator(recipe, task):
    with pytest.raises(RecipeError, match="keep_best needs a validation set"):
        load_recipe(recipe, {"evaluators.task": task, "checkpoint.keep_best": 1})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"metrics": ["exactmatch"]}, "metrics.0 must be 'exact_match', 'contains'"),
        ({"metrics": ["f1"]}, "f1 is not a metric of a model that writes"),
        ({"metrics": ["absent.py:score"]}, "there is no file absent.py"),
        ({"max_tokens": 3}, "Did you mean max_new_tokens?"),
    ],
)
def test_check_refuses_a_wrong_evaluator(recipe, task, options, words):
    with pytest.raises(RecipeError, match=words):
        load_recipe(recipe, {"evaluators.task": task | options})


def test_an_evaluator_with_no_rows_says_so_and_bars_nothing(train, caplog):
    run = train(evaluators={"task": {"max_rows": 2}})
    assert run.summary["status"] == "finished" and "evaluators.task has no effect without rows" in caplog.text


@pytest.mark.parametrize("train_on", ["replies", "everything"])
def test_prompts_that_are_also_trained_on_are_counted_before_training(train, train_on, caplog):
    trained = [{"messages": chat("What is it?", "a", "And then?", "b")}, {"prompt": "2 + 2 =", "completion": " 4"}]
    judged = [chat(" what  IS it?", "other"), chat("And then?", "b"), chat("What is it?", "a", "And then?", "c")]
    data = {"_target_": "recipe_components.data.ChatDataset", "train_on": train_on}
    members = {f"set{n}": data | {"path": str(write_jsonl(Path(f"{n}.jsonl"), [row]))} for n, row in enumerate(trained)}
    path = write_jsonl(Path("judged.jsonl"), [{"messages": own} for own in judged])
    plain = write_jsonl(Path("plain.jsonl"), [{"prompt": f"2 + {n} =", "completion": " 5"} for n in (2, 3)])
    evaluators = {name: {"path": own, "max_new_tokens": 1} for name, own in (("chat", path), ("plain", plain))}
    leaks = train(dataset=mixture(members), validation_dataset__path=path, evaluators=evaluators).summary["leaks"]
    counts = {name: (own["in_training"], own["prompts"]) for name, own in leaks.items()}
    assert counts == {"validation_dataset": (2, 3), "evaluators.chat": (2, 3), "evaluators.plain": (1, 2)}
    assert "validation_dataset: 2 of 3 prompts are also in the training data" in caplog.text


@pytest.mark.parametrize("wording", [{"text": "Q: {q} A: {a}"}, {"system": "S", "question": "{q}", "answer": "{a}"}])
def test_a_leak_is_found_under_the_wording_of_the_training_data(train, wording):
    asked = [{"q": "one", "a": "other"}, {"q": "two", "a": "2"}]
    without_system = {key: text for key, text in wording.items() if key != "system"}
    run = train(
        dataset={"rows": [{"q": "one", "a": "1"}], "format": wording},
        validation_dataset={"rows": asked, "format": without_system},
        evaluators={"task": {"rows": asked, "max_new_tokens": 1}},
    )
    assert list(run.summary["leaks"].values()) == [{"prompts": 2, "in_training": 1}] * 2


def test_held_out_rows_leak_only_if_they_are_there_twice(cli, recipe):
    for copies, leaked in ((1, 0), (20, 1)):
        rows = write_jsonl(Path("a.jsonl"), [{"question": f"q{n}", "answer": "a"} for n in range(2)] * copies)
        shown = cli("data", recipe, "--dataset.path", rows, "--dataset.validation_fraction", 0.01).out
        assert f"validation_dataset: {leaked} of 1 prompts are also" in shown


def test_the_same_question_about_another_image_is_no_leak(train, seeing):
    folder = Path(seeing()["dataset"]["path"]).parent
    rows = [{"question": "<image>What is it?", "answer": "a", "image": str(folder / f"{n}_0.png")} for n in (0, 3)]
    path = str(write_jsonl(Path("a.jsonl"), rows))
    validation, task = seeing()["dataset"] | {"path": path}, {"path": path, "max_new_tokens": 1}
    leaks = train(**seeing(), validation_dataset=validation, evaluators={"task": task}).summary["leaks"]
    assert list(leaks.values()) == [{"prompts": 2, "in_training": 1}] * 2
