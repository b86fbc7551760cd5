import fcntl
import json
import os
import shutil
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import recipe_engine
from recipe_components.checkpoint.encoding import read_state, write_state
from recipe_engine import RecipeError
from recipe_engine.errors import TrainingError
from tests.helpers import ROOT, assert_identical, folder_contents, read_jsonl, write_jsonl


@pytest.fixture
def long_run(train, recipe):
    """Six steps over three epochs, with everything in them that has a state."""

    def run(**overrides):
        settings = {
            "model__config__attention_dropout": 0.1,
            "dataloader__shuffle": True,
            "lr_scheduler": {"lr_warmup_steps": 2},
            "validation_dataset__path": recipe.with_name("rows.jsonl"),
            "step_scheduler": {"max_steps": 6, "val_every_steps": 2, "ckpt_every_steps": 2},
            "callbacks__raise": {"_target_": "tests.parts.Raise"},
        }
        return train(**settings | overrides)

    return run


def assert_same_run(resumed, unbroken):
    assert_identical(resumed.weights, unbroken.weights)
    for split, keys in (
        ("training", ("step", "epoch", "loss", "lr", "grad_norm")),
        ("validation", ("step", "val_loss")),
    ):
        ours, theirs = ([[line[key] for key in keys] for line in getattr(run, split)] for run in (resumed, unbroken))
        assert ours == theirs
    assert resumed.summary == unbroken.summary


@pytest.mark.parametrize("stop", [3, 4], ids=["inside an epoch", "at an epoch's end"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"peft__dropout": 0.1, "swap__prefetch": 1, "precision": "fp16"},
        {"lr_scheduler": {"_target_": "torch.optim.lr_scheduler.MultiStepLR", "milestones": [2, 5]}},
    ],
    ids=["full", "swapped fp16 LoRA", "torch's scheduler"],
)
def test_a_stopped_run_resumes_bit_for_bit(long_run, stop, settings):
    stopped = long_run(output_dir="run", step_scheduler__max_steps_this_run=stop, **settings)
    assert (stopped.summary["status"], stopped.summary["step"]) == ("stopped", stop)
    resumed = long_run(output_dir="run", **settings)
    assert len(resumed.gradients) == 6 - stop
    assert_same_run(resumed, long_run(**settings))


@pytest.mark.parametrize(
    ("step", "interrupt", "status"), [(2, False, "failed"), (4, False, "failed"), (4, True, "stopped")]
)
def test_a_crashed_run_resumes_with_no_doubled_or_torn_line(long_run, step, interrupt, status):
    with pytest.raises(KeyboardInterrupt if interrupt else ZeroDivisionError):
        long_run(output_dir="run", callbacks__raise__step=step, callbacks__raise__interrupt=interrupt)
    assert json.loads(Path("run/summary.json").read_text())["status"] == status
    with Path("run/training.jsonl").open("a") as log:
        log.write('{"step": 4, "lo')
    assert_same_run(long_run(output_dir="run"), long_run())


def test_a_failed_save_leaves_the_earlier_checkpoint_in_use(long_run, monkeypatch):
    long_run(output_dir="run", step_scheduler__max_steps_this_run=2, checkpoint__keep_last=1)

    def full_disk(folder, step):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="No space left"):
        patch.setattr("recipe_components.checkpoint.checkpointer.write_manifest", full_disk)
        long_run(output_dir="run", checkpoint__keep_last=1)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step_000002"]
    assert_same_run(long_run(output_dir="run", checkpoint__keep_last=2), long_run())
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step_000004", "step_000006"]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink])
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(long_run, caplog, damage):
    long_run(output_dir="run", step_scheduler__max_steps_this_run=4)
    damage(Path("run/checkpoints/step_000004/optimizer.safetensors"))
    assert_same_run(long_run(output_dir="run"), long_run())
    assert "step_000004 is damaged: optimizer.safetensors" in caplog.text
    assert Path("run/checkpoints/damaged_step_000004_1/model.safetensors").exists()


def test_a_run_with_no_whole_checkpoint_is_refused_and_left_alone(long_run):
    long_run(output_dir="run", step_scheduler__max_steps_this_run=1)
    flip_a_bit(Path("run/checkpoints/step_000001/model.safetensors"))
    before = folder_contents(Path("run"))
    with pytest.raises(RecipeError, match="No checkpoint is whole"):
        long_run(output_dir="run")
    assert folder_contents(Path("run")) == before


def test_an_adapter_run_does_not_copy_the_frozen_base(train):
    ours = train(peft=True)
    assert_identical(load_file(ours.folder / "checkpoints/step_000003/model.safetensors"), ours.weights)
    assert all("lora_" in name for name in ours.weights) and not (ours.folder / "base_model").exists()


def test_a_finished_run_says_so_and_changes_nothing(cli):
    cli("smoke/full", "output_dir=run")
    before = folder_contents(Path("run"))
    for words in (["smoke/full", "output_dir=run"], ["run/recipe.yaml"]):
        again = cli(*words)
        assert again.status == 0 and "already finished" in again.err
    assert folder_contents(Path("run")) == before


def test_a_moved_run_goes_on_for_longer_with_other_memory_settings(train, caplog):
    Path(train(peft=True).folder).rename("moved")
    recipe_engine.run(
        "moved/recipe.yaml", {"step_scheduler.max_steps": 5, "swap": True, "activation_checkpointing": True}
    )
    assert "step_scheduler.max_steps was 3 and is now 5" in caplog.text
    unbroken = train(peft=True, step_scheduler__max_steps=5)
    assert_identical(load_file("moved/checkpoints/step_000005/model.safetensors"), unbroken.weights)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 1}, "seed was 42 and is now 1"),
        ({"optimizer__eps": 1e-3}, "optimizer.eps was 1e-08 and is now 0.001"),
        ({"peft": True}, "peft was not set"),
        ({"step_scheduler__global_batch_size": 2}, "global_batch_size was 4"),
        ({"step_scheduler__max_steps": 2}, "already at step 3"),
        ({"dataset__path": "other.jsonl"}, "examples are not those"),
        ({"checkpoint": None}, "checkpoint is null"),
    ],
)
def test_a_change_that_would_make_it_another_run_is_refused_and_loses_nothing(train, change, cause):
    write_jsonl(Path("other.jsonl"), [{"question": "a", "answer": "b"}] * 7)
    before = folder_contents(train(output_dir="run").folder)
    with pytest.raises(RecipeError, match=cause):
        train(output_dir="run", **change)
    assert folder_contents(Path("run").resolve()) == before


def test_a_folder_that_is_not_a_run_or_is_in_use_is_refused(train):
    Path("mine").mkdir()
    Path("mine/summary.json").write_text("{}")
    with pytest.raises(RecipeError, match="is not a run's folder"):
        train(output_dir="mine")
    Path("busy").mkdir()
    descriptor = os.open("busy", os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    with pytest.raises(RecipeError, match="in use by another process"):
        train(output_dir="busy")
    os.close(descriptor)


def test_state_of_any_plain_kind_comes_back_as_it_was():
    shared = torch.arange(4.0)
    plain = {
        1: (2, [3.5, None]),
        "set": {1},
        "recent": deque([1], 3),
        "count": Counter(a=2),
        "b": b"\0",
        "inf": float("inf"),
    }
    write_state({"plain": plain, "tensors": [shared, shared[1:]], "array": np.eye(2)}, Path("state"))
    state = read_state(Path("state"))
    assert repr(state["plain"]) == repr(plain) and np.array_equal(state["array"], np.eye(2))
    assert_identical(state["tensors"], [shared, shared[1:]])
    with pytest.raises(TrainingError, match="mine/thing has the type object"):
        write_state({"mine": {"thing": object()}}, Path("state"))


def test_a_run_stored_in_format_1_resumes():
    """tests/fixtures/format_1 must never be written again: it stands for the runs that users have."""
    shutil.copytree(ROOT / "tests/fixtures/format_1", "fixture")
    result = recipe_engine.run("fixture/run/recipe.yaml", {"step_scheduler.max_steps_this_run": None})
    assert result.summary["status"] == "finished"
    losses = [line["loss"] for line in read_jsonl("fixture/run/training.jsonl")]
    assert losses == pytest.approx(json.loads(Path("fixture/unbroken_losses.json").read_text()), rel=1e-5)
