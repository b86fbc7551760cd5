"""The objective, the transform and the callback of docs/components.md, just as a user would copy them."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.helpers import ROOT, assert_identical, gradients_of, read_jsonl


@pytest.fixture(autouse=True)
def copied(in_empty_folder):
    page = (ROOT / "docs/components.md").read_text(encoding="utf-8")
    Path("mine.py").write_text("\n\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    Path("mine.yaml").write_text(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[0])


def test_the_recipe_trains_resumes_exports_and_is_planned(cli):
    assert cli("mine.yaml", "output_dir=run", "step_scheduler.max_steps_this_run=3").status == 0
    assert cli("mine.yaml", "output_dir=run").status == cli("plan", "mine.yaml").status == 0
    lines = read_jsonl("run/validation.jsonl")
    assert [line["own/count"] for line in lines] == [1, 2, 3] and all(0 <= line["val_finished"] <= 1 for line in lines)
    assert lines[-1]["val_loss"] < lines[-1]["cross_entropy"] < lines[0]["cross_entropy"]
    assert cli("export", "run", "--to", "exported").status == 0
    assert_identical(load_file("exported/model.safetensors"), load_file("run/model/model.safetensors"))


def test_the_objective_has_the_gradient_of_its_formula(train, saved_model, examples):
    ours, stock = train(objective={"_target_": "mine.py:Focal"}), AutoModelForCausalLM.from_pretrained(saved_model())
    each = torch.cat(
        [
            torch.nn.functional.cross_entropy(stock(tokens).logits[0, :-1], labels[0, 1:], reduction="none")[
                labels[0, 1:] != -100
            ]
            for tokens, labels in examples[:4]
        ]
    )
    ((1 - (-each.detach()).exp()) ** 2 * each).mean().backward()
    torch.testing.assert_close(ours.gradients[0], gradients_of(stock), rtol=1e-4, atol=2e-6)


def test_the_transform_changes_training_and_not_validation(train, recipe):
    data = {"validation_dataset__path": recipe.with_name("rows.jsonl")}
    ours, usual = train(transforms__noise={"_target_": "mine.py:EmbeddingNoise"}, **data), train(**data)
    assert ours.validation[0]["val_loss"] == usual.validation[0]["val_loss"]
    assert ours.training[0]["loss"] != usual.training[0]["loss"]
