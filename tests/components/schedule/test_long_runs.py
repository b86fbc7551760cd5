"""The batch size's ramp, the weight decay's schedule, and z-loss."""

import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM

from recipe_components.lm import chunked_loss
from recipe_components.schedule.step_sizes import Ramp, StepSizes
from recipe_engine import RecipeError, load_recipe
from tests.helpers import gradients_of, stock_loss


@pytest.mark.parametrize(
    ("epoch", "full", "ramp", "sizes"),
    [
        (1000, 8, Ramp(2, 2, 18), [2, 2, 2, 4, 4, 6, 8, 8]),
        (1000, 8, Ramp(1, 3, 9), [1, 1, 1, 4, 7, 8, 8]),
        (11, 4, Ramp(2, 1, 10), [2, 2, 2, 3, 2, 4, 4, 3, 4]),
        (10, 4, Ramp(1, 3, 3), [1, 1, 1, 4, 3, 4, 4, 2, 4]),
        (10, 4, None, [4, 4, 2, 4, 4, 2, 4]),
    ],
)
def test_the_sizes_of_steps_as_worked_out_by_hand(epoch, full, ramp, sizes):
    ours, ends = StepSizes(epoch, full, ramp), list(itertools.accumulate(sizes))
    for step, (size, end) in enumerate(zip(sizes, ends, strict=True), 1):
        epochs, start = divmod(end - size, epoch)
        assert ours.span_of(step) == (epochs + 1, start, start + size)
        assert ours.steps_for(end) == ours.steps_for(end - size + 1) == step


def test_a_ramped_run_with_a_rising_decay_is_a_plain_loop_whose_schedule_knows_its_length(train, saved_model, examples):
    ours = train(
        step_scheduler={"batch_size_ramp": {"start": 2, "increment": 1, "samples": 8}, "max_steps": None},
        step_scheduler__num_epochs=2,
        optimizer={"eps": 0.1, "weight_decay": 0.1},
        lr_scheduler={"lr_decay_style": "linear", "start_wd": 1, "end_wd": 3, "wd_incr_steps": 4},
    )
    model = AutoModelForCausalLM.from_pretrained(saved_model())
    groups = [{"params": [item for item in model.parameters() if item.ndim == ndim]} for ndim in (2, 1)]
    optimizer = torch.optim.AdamW(groups, eps=0.1, weight_decay=0)
    cuts, decays = [(0, 2), (2, 4), (4, 7), (0, 3), (3, 7)], [1, 1.5, 2, 2.5, 3]
    for step, (cut, decay) in enumerate(zip(cuts, decays, strict=True)):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * (1 - step / 5)
        optimizer.param_groups[0]["weight_decay"] = decay
        stock_loss(model, examples[slice(*cut)]).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(ours.weights, dict(model.named_parameters()))
    assert [line["schedule/global_batch_size"] for line in ours.training] == [2, 2, 3, 3, 4]
    assert [line["schedule/weight_decay"] for line in ours.training] == decays


def test_without_its_schedule_a_resumed_run_has_the_optimizers_own_decay(train):
    train(output_dir="run", lr_scheduler__end_wd=5, step_scheduler__max_steps_this_run=2)
    assert train(output_dir="run").run.optimizer.param_groups[0]["weight_decay"] == 0.01


@pytest.mark.parametrize(("architecture", "is_chunked"), [("gemma2", True), ("llama", False)])
def test_z_loss_is_in_the_gradient_and_is_logged_apart(
    train, recipe, saved_model, examples, monkeypatch, architecture, is_chunked
):
    monkeypatch.setattr(chunked_loss, "tiling_on", lambda device: chunked_loss.Tiling(rows=100, logits=259 * 7))
    ours = train(
        architecture,
        objective={"z_loss_coef": 0.1, "chunked_logits": is_chunked},
        validation_dataset={"path": recipe.with_name("rows.jsonl"), "max_rows": 4},
        step_scheduler__max_steps=1,
    )
    model = AutoModelForCausalLM.from_pretrained(saved_model(architecture), attn_implementation="eager")
    logits = torch.cat([model(tokens).logits[0, :-1][labels[0, 1:] != -100] for tokens, labels in examples[:4]])
    loss, z_loss = stock_loss(model, examples[:4]), 0.1 * logits.exp().sum(1).log().square().mean()
    (loss + z_loss).backward()
    torch.testing.assert_close(ours.gradients[0], gradients_of(model))
    logged = ours.training[0]["loss"], ours.validation[0]["val_loss"], ours.training[0]["loss/z_loss"]
    assert logged == pytest.approx((loss.item(), loss.item(), z_loss.item()))
    assert ours.run.objective.chunked_logits == is_chunked


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"step_scheduler.batch_size_ramp": {"start": 4, "increment": 1, "samples": 9}}, "below global_batch_size"),
        ({"step_scheduler.batch_size_ramp": {"start": 1, "increment": 1}}, "needs samples"),
        ({"lr_scheduler.start_wd": 0.1}, "no effect without end_wd"),
    ],
)
def test_check_refuses_what_cannot_work(recipe, overrides, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(recipe, overrides)
