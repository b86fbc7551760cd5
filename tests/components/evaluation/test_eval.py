"""`recipe-run eval`, against stock transformers on one row at a time."""

import json
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from recipe_components.evaluation.api import evaluate, generate
from tests import vision
from tests.components.evaluation.conftest import ASKED
from tests.helpers import chat, folder_contents, mixture, read_jsonl, stock_loss, target, tokenize_by_hand, write_jsonl

SHORT = ("--max-new-tokens", 6)


def perplexity(folder, tokenizer, pairs):
    examples = [tokenize_by_hand(tokenizer, *pair) for pair in pairs]
    return math.exp(stock_loss(AutoModelForCausalLM.from_pretrained(folder), examples).item())


def test_a_run_is_scored_on_its_validation_data_against_its_base(cli, learned, saved_model, stock_replies, tokenizer):
    before = folder_contents(learned)
    done = cli(
        "eval", learned, "--base", "--json", "--to", "new/rows.jsonl", *SHORT, "--metric", "exact_match", "perplexity"
    )
    outcome, rows = json.loads(done.out), read_jsonl("new/rows.jsonl")
    assert [row["completion"] for row in rows] == stock_replies(learned / "model")
    assert [row["base"]["completion"] for row in rows] == stock_replies(saved_model())
    assert [(row["id"], row["scores"]["exact_match"]) for row in rows] == [(0, 1), (1, 1), (2, 0), (3, 0)]
    for own, folder, share in ((outcome, learned / "model", 0.5), (outcome["base"], saved_model(), 0)):
        expected = {"exact_match": share, "perplexity": perplexity(folder, tokenizer, ASKED)}
        assert own["metrics"] == pytest.approx(expected, rel=1e-4)
    assert (outcome["examples"], outcome["cut_off"], outcome["base"]["cut_off"]) == (4, 0, 4)
    low, high = outcome["difference"]["intervals"]["exact_match"]
    assert low < 0 < outcome["difference"]["metrics"]["exact_match"] == 0.5 < high
    assert folder_contents(learned) == before


def test_the_table_shows_the_worst_rows_and_calls_noise_noise(cli, learned):
    out = cli("eval", learned, "--base", *SHORT).out
    assert (
        "asked.jsonl:3: exact_match 0.0%, contains 0.0%\n  prompt     three?\n  reference  3\n  reply      333" in out
    )
    assert "asked.jsonl:1" not in out and "50.0% (15.0% to 85.0%)" in out and "may be noise" in out


def test_a_step_an_export_and_an_adapter_are_scored_as_their_run(learned, asked, train):
    def measured(model, **options):
        return evaluate(model, asked, "perplexity", device="cpu", **options).outcome

    logged = [line["perplexity"] for line in read_jsonl(learned / "evaluation_task.jsonl")]
    assert measured(learned, step=35)["metrics"]["perplexity"] == pytest.approx(logged[1], rel=1e-4)
    run = train(peft={"rank": 2}, swap={"prefetch": 1}).folder
    of_run, of_export = measured(run, base=True), measured((run / "model").rename("export"), base=True)
    assert of_export["metrics"] == pytest.approx(of_run["metrics"], rel=1e-4) != of_run["base"]["metrics"]
    assert [own["base"]["metrics"]["perplexity"] for own in (of_run, of_export)] == pytest.approx(
        [logged[0]] * 2, rel=1e-4
    )


@pytest.mark.parametrize("is_mixed", [False, True])
def test_held_out_rows_are_those_that_the_run_validated_on(train, is_mixed):
    rows = [{"question": f"q{n}", "answer": "a" * n} for n in range(9)]  # The first is bad, and is skipped.
    data = {"path": str(write_jsonl(Path("a.jsonl"), rows).resolve()), "validation_fraction": 0.4, "on_bad_row": "skip"}
    member = {"_target_": "recipe_components.data.ChatDataset"} | data
    run = train(dataset=mixture({"a": member, "b": member | {"split_seed": 1}}) if is_mixed else data)
    found = evaluate(run.folder, metrics=["perplexity"])
    assert len(found.rows) == 3 * (1 + is_mixed) and all(row["question"] for row in found.rows)
    assert math.log(found.metrics["perplexity"]) == pytest.approx(run.validation[-1]["val_loss"], rel=1e-5)


def test_running_text_gets_its_perplexity(train):
    Path("a.txt").write_text("Some words, and then more of them. " * 9)
    data = target(
        "recipe_components.data.PretrainingDataset",
        path=str(Path("a.txt").resolve()),
        sequence_length=16,
        validation_tokens=40,
    )
    run = train(dataset=data)
    assert math.log(evaluate(run.folder).metrics["perplexity"]) == pytest.approx(
        run.validation[-1]["val_loss"], rel=1e-5
    )
    assert list(evaluate(run.folder, "a.txt").metrics) == ["perplexity"]


@pytest.mark.parametrize("answers", [["22", "1", "4444"], ["B", "a", "C"], [1, 0, 2]])
def test_the_likeliest_choice_is_picked_however_the_right_one_is_named(learned, tokenizer, answers):
    questions, choices = ["two", "three?", "what"], ["1", "22", "4444", "333"]
    rows = [
        {"question": own, "choices": choices, "label": right} for own, right in zip(questions, answers, strict=True)
    ]
    model = AutoModelForCausalLM.from_pretrained(learned / "model")

    def loss(question, choice):
        return stock_loss(model, [tokenize_by_hand(tokenizer, question, choice)]) * (len(choice) + 1)

    picks = [min(choices, key=lambda choice: loss(question, choice)) for question in questions]
    found = evaluate(learned, rows)
    assert [row["choice"] for row in found.rows] == picks and picks[:2] == ["22", "333"]
    assert found.metrics == {"multiple_choice": pytest.approx((1 + (picks[2] == "4444")) / 3)}


def test_calls_are_read_from_the_reply_and_reasoning_is_left_out(learned, scripted):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"x": 1, "y": 2}'}}]}
    rows = [{"messages": [*chat("q"), call], "tools": [{"name": "add"}]}] * 2 + [{"messages": chat("q", "a", "r", "b")}]
    written = '<tool_call>\n{"name": "add", "arguments": {"y": 2, "x": %d}}\n</tool_call>'
    scripted.texts = [written % 1, written % 3, "<think>\nHm.\n</think>\n\nb"]
    assert evaluate(learned, rows).metrics == pytest.approx({"tool_call": 2 / 3, "tool_name": 1, "exact_match": 2 / 3})
    assert '"add"' in scripted.prompts[0] and scripted.prompts[2].endswith("r<|im_end|>\n<|im_start|>assistant\n")


def test_rows_are_worded_as_the_training_data_was(train, scripted):
    data = write_jsonl(Path("a.jsonl"), [{"body": "q", "title": "t"}]).resolve()
    run = train(dataset={"path": data, "format": {"system": "S", "question": "Sum up: {body}", "answer": "{title}!"}})
    scripted.texts = ["u!"]
    assert evaluate(run.folder, [{"body": "r", "title": "u"}], "exact_match").metrics == {"exact_match": 1}
    assert "system\nS<|im_end|>\n<|im_start|>user\nSum up: r<" in scripted.prompts[0]


def test_prompts_and_completions_are_plain_text_and_keep_their_reference(learned, scripted, caplog):
    scripted.texts = [" 4"]
    (row,) = evaluate(learned, [{"prompt": "2 + 2 =", "completion": " 4 "}]).rows
    assert (row["completion"], row["original_completion"], row["scores"]["exact_match"]) == (" 4", " 4 ", 1)
    assert scripted.prompts[0].endswith("2 + 2 =") and "was trained on conversations" in caplog.text


@pytest.mark.parametrize("field", ["completion", "answer", "reference"])
def test_a_models_own_replies_never_pass_for_the_references(learned, scripted, field, caplog):
    generate(learned, [{"prompt": "q", field: "right"}], "out.jsonl")
    asked = scripted.prompts
    assert evaluate(learned, "out.jsonl", "exact_match").metrics == {"exact_match": 0} and scripted.prompts == asked
    scripted.texts = ["right"]
    assert evaluate(learned, "out.jsonl", "exact_match").metrics == {"exact_match": 1}
    assert "which are not what is scored" in caplog.text


def test_scores_replace_only_earlier_scores_and_no_field_of_a_row(learned, scripted):
    scripted.texts = ['{"a": 1}']
    for _ in range(2):
        evaluate(
            learned, [{"question": "q", "answer": {"a": 1}, "scores": [5], "base": 2}], "json_fields", to="out.jsonl"
        )
    kept = {"question": "q", "answer": {"a": 1}, "original_scores": [5], "original_base": 2}
    assert read_jsonl("out.jsonl") == [kept | {"completion": '{"a": 1}', "scores": {"json_fields": 1}}]


def test_a_model_that_sees_images_is_shown_each_rows_own(train, seeing):
    run = train(**seeing(), validation_dataset=seeing()["dataset"])
    found = evaluate(run.folder, seeing()["dataset"]["path"], ["perplexity", "contains"], max_new_tokens=3)
    assert math.log(found.metrics["perplexity"]) == pytest.approx(run.validation[-1]["val_loss"], rel=1e-5)
    model, processor = (
        kind.from_pretrained(run.folder / "model") for kind in (AutoModelForImageTextToText, AutoProcessor)
    )
    for number in (0, 2, 4):
        inputs = vision.stock_inputs(processor, number)
        length = int((inputs.pop("labels") != -100).nonzero()[0, 1])
        inputs |= {key: inputs[key][:, :length] for key in ("input_ids", "attention_mask")}
        with torch.no_grad():
            new = model.generate(**inputs, max_new_tokens=3, do_sample=False)[0, length:].tolist()
        assert found.rows[number]["completion"] == processor.decode(new, skip_special_tokens=True).lstrip()


def test_a_users_function_is_named_by_its_file_and_its_failure_loses_no_reply(cli, learned):
    Path("mine.py").write_text(
        "def size(reply):\n    print('hello')\n    return len(reply)\n\n\ndef bad(reply):\n    return {}[reply]\n"
    )
    assert json.loads(cli("eval", learned, "--max-rows", 3, "--metric", "mine.py:size", "--json").out)["metrics"] == {
        "size": 2
    }
    failed = cli("eval", learned, "--metric", "mine.py:bad", "--to", "kept.jsonl", *SHORT)
    assert failed.status == 2 and "asked.jsonl:1 with KeyError" in failed.err and "mine.py:7" in failed.err
    assert read_jsonl("kept.jsonl")[0]["completion"] == "1"


@pytest.mark.parametrize(
    ("rows", "flags", "words"),
    [
        ([{"question": "q"}], [], "a.jsonl:1: the row has question"),
        ([{"messages": chat("q", "a")}, {"messages": chat("q")}], [], "a.jsonl:2: the row does not end in a reply"),
        ([{"messages": chat("q", "a")}], ["--metric", "exactmatch"], "Did you mean exact_match?"),
        ([{"messages": chat("q", "a")}], ["--metric", "accuracy"], "not a metric of a model that writes"),
        ([{"messages": chat("q", "a")}], ["--metric", "final_number"], "a.jsonl:1: the reference has no number"),
        ([{"messages": chat("q", "a")}], ["--metric", "json_fields"], "is not a JSON object"),
        ([{"messages": chat("q", "a")}], ["--to", "a.jsonl"], "is the data itself"),
        ([{"messages": chat("q", "a")}], ["--to", "mine.jsonl"], "is no earlier evaluation"),
        ([{"messages": chat("q", "a")}], ["--batch-size", "0"], "--batch-size must be 1 or more"),
        ([{"question": "q", "answer": "c", "choices": ["x", "y"]}], [], "is none of x, y"),
        ([{"question": "q", "answer": "a", "image": "cat.png"}], [], "the model sees no images"),
        ([{"text": "Words."}], ["--metric", "exact_match"], "running text"),
        ([{"question": "q", "answer": "", "label": "hard"}], [], "the answer is empty"),
        ([{"prompt": "q", "answer": ["a", "b"]}], [], "answer must be text, not a list"),
        ([{"question": "q", "answer": 1, "choices": ["1", "2"]}], [], "is both a choice and a place"),
        (
            [{"question": "q", "answer": "a", "scores": {}}],
            ["--data", "a*.jsonl", "--to", "a.jsonl"],
            "the data itself",
        ),
        ([{"question": "q", "answer": "a"}], ["--data", ".", "--to", "new.jsonl"], "would be read as a part of it"),
        ([{"question": "q", "answer": "a"}], ["--metric", "builtins.max"], "does not say what it takes"),
        ([], [], "there is no row"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_the_model_is_loaded(cli, learned, monkeypatch, rows, flags, words):
    monkeypatch.setattr("recipe_components.generation.loading.build_model", None)
    Path("mine.jsonl").write_text('{"scores": {}}')
    refused = cli("eval", learned, "--data", write_jsonl(Path("a.jsonl"), rows), *flags)
    assert refused.status == 2 and words in refused.err and not refused.out
    assert Path("mine.jsonl").read_text() == '{"scores": {}}' and read_jsonl("a.jsonl") == rows
