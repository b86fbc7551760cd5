"""What `run` returns. Stock transformers is what its replies are compared with."""

import json
import shutil
from pathlib import Path

import datasets
import pandas as pd
import pytest
from transformers import AutoModelForCausalLM

from recipe_engine import RecipeError, Result, run
from tests import vision
from tests.helpers import RELEASE, chat, read_jsonl


def stock_reply(model, tokenizer, question):
    inputs = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True, return_tensors="pt")
    made = model.generate(**inputs, max_new_tokens=4, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(made[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


def test_a_result_generates_and_evaluates_with_objects_that_its_recipe_cannot_name(
    mapping, saved_model, tokenizer, rows
):
    base = AutoModelForCausalLM.from_pretrained(saved_model())

    def length(reply):
        return len(reply)

    evaluator = {"rows": rows[:3], "metrics": ["exact_match", length], "max_new_tokens": 4}
    given = {"model": base, "tokenizer": tokenizer, "validation_dataset": {"rows": rows[:3]}}
    result = run(mapping | given | {"evaluators": {"task": evaluator}})
    trained, questions = (
        AutoModelForCausalLM.from_pretrained(result.output_dir / "model"),
        [row["question"] for row in rows[:3]],
    )
    replies, before = ([stock_reply(model, tokenizer, text) for text in questions] for model in (trained, base))
    assert replies != before

    assert result.generate(questions[0], max_new_tokens=4) == replies[0]
    assert result.generate(iter(questions), max_new_tokens=4) == replies
    made = result.generate(datasets.Dataset.from_list(rows[:3]), max_new_tokens=4)
    assert [(row["question"], row["completion"]) for row in made] == list(zip(questions, replies, strict=True))
    with pytest.raises(RecipeError, match="is a DataFrame"):
        result.generate(pd.DataFrame(rows))

    scored = result.evaluate(metrics=[length], base=True, max_new_tokens=4)
    assert [(row["completion"], row["base"]["completion"]) for row in scored.rows] == list(
        zip(replies, before, strict=True)
    )
    assert scored.metrics["length"] == result.metrics["task/length"] == pytest.approx(sum(map(len, replies)) / 3)
    assert result.metrics["val_loss"] == read_jsonl(result.output_dir / "validation.jsonl")[-1]["val_loss"]


def test_the_command_line_evaluates_a_run_on_the_rows_that_it_has_kept(mapping, rows, cli):
    result = run(mapping, {"validation_dataset.rows": rows[:2]})
    outcome = json.loads(cli("eval", result.output_dir, "--metric", "perplexity", "--json").out)
    assert outcome["examples"] == 2
    assert outcome["metrics"]["perplexity"] == pytest.approx(result.metrics["val_perplexity"], rel=1e-4)


def test_a_result_is_prompted_with_an_image_as_with_its_file(recipe, seeing):
    result, image = run(recipe, seeing() | {"step_scheduler.max_steps": 1}), vision.noise((20, 12))
    image.save("own.png")
    given = ([{"question": "What?", "answer": "Noise.", "image": own}] for own in (image, "own.png", image.rotate(90)))
    held, filed, other = (result.evaluate(rows, ["perplexity"]).metrics for rows in given)
    assert held == filed != other


def test_a_run_of_the_last_release_has_the_metrics_of_its_logs():
    folder = Path(shutil.copytree(RELEASE / "runs/swapped_lora", "run"))
    summary = json.loads((folder / "summary.json").read_bytes())
    last = {name: value for path in sorted(folder.glob("*.jsonl")) for name, value in read_jsonl(path)[-1].items()}
    metrics = Result(folder, summary).metrics
    assert "metrics" not in summary and "loss" in metrics
    assert metrics == {name: last[name] for name in ("loss", "val_loss", "val_perplexity") if name in last}
