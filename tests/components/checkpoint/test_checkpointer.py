import fcntl
import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
import threading
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import recipe_engine
from recipe_components.checkpoint import export_checkpoint
from recipe_components.checkpoint.encoding import Encoded, read_state
from recipe_components.checkpoint.manifest import describe, write_manifest
from recipe_components.checkpoint.snapshot import Snapshot
from recipe_engine import RecipeError
from recipe_engine.errors import TrainingError
from tests.helpers import (
    ROOT,
    assert_identical,
    assert_same_run,
    flip_a_bit,
    folder_contents,
    kept_steps,
    read_jsonl,
    write_jsonl,
)
from tests.parts import Recorder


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


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_leaves_the_earlier_checkpoint_in_use(long_run, background):
    settings = {"output_dir": "run", "checkpoint": {"keep_last": 1, "background": background}}
    long_run(step_scheduler__max_steps_this_run=2, **settings)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Room for the weights, but not for the optimizer's state after them.
    room = Path("run/checkpoints/step_000002/model.safetensors").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(TrainingError, match="step_000004 could not be saved"):
            long_run(**settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step_000002"]
    assert_same_run(long_run(output_dir="run", checkpoint__keep_last=2), long_run())
    assert kept_steps("run") == [4, 6]


def test_a_kill_between_two_files_of_a_save_falls_back_to_the_checkpoint_before(long_run, caplog):
    long_run(output_dir="run", step_scheduler__max_steps_this_run=4)
    draft = Path("run/checkpoints/step_000004").rename("run/checkpoints/.step_000004.partial")
    (draft / "manifest.json").unlink()
    resumed = long_run(output_dir="run")
    assert len(resumed.gradients) == 4 and "The save of step_000004 was cut short" in caplog.text
    assert_same_run(resumed, long_run())


def test_a_background_save_holds_its_own_step_while_training_goes_on(long_run, monkeypatch):
    usual, write, gone_on = long_run(), Snapshot.write, threading.Event()

    def late_write(*arguments):
        assert gone_on.wait(60), "training waited for the save"
        write(*arguments)

    monkeypatch.setattr(Snapshot, "write", late_write)
    monkeypatch.setattr(Recorder, "after_step", lambda self, run: run.step == 3 and gone_on.set())
    ours = long_run(checkpoint__background=True)
    for name in ("model", "optimizer", "rank_0"):
        files = (run.folder / f"checkpoints/step_000002/{name}.safetensors" for run in (ours, usual))
        assert_identical(*map(load_file, files))


@pytest.mark.parametrize(
    ("interval", "steps"),
    [
        ({"ckpt_every_epochs": 1}, [2, 4, 5]),
        ({"ckpt_every_epochs": 2, "ckpt_every_steps": 3}, [3, 4, 5]),
        ({"ckpt_every_minutes": 2.5}, [3, 5]),
    ],
)
def test_checkpoints_come_by_steps_epochs_or_minutes(train, monkeypatch, interval, steps):
    monkeypatch.setattr(Recorder, "after_step", lambda self, run: clock.append(60 * run.step))
    monkeypatch.setattr("recipe_components.schedule.steps.monotonic", lambda: clock[-1])
    clock = [0]
    assert kept_steps(train(step_scheduler={"max_steps": 5, **interval}).folder) == steps


@pytest.mark.parametrize(("mode", "kept", "best"), [("min", [2, 4, 6], 4), ("max", [1, 3, 6], 3)])
def test_the_best_checkpoints_are_saved_and_kept_across_a_resume(long_run, mode, kept, best):
    settings = {
        "output_dir": "run",
        "objective": {"_target_": "tests.parts.Scripted", "figures": [0, 8, 2, 9, 1, 5, 6]},
        "step_scheduler": {"max_steps": 6, "val_every_steps": 1},
        "checkpoint": {"keep_last": 1, "keep_best": 2, "best_metric": "figure", "best_mode": mode},
    }
    long_run(**settings, step_scheduler__max_steps_this_run=5)
    assert long_run(**settings).summary["best_checkpoint"] == f"checkpoints/step_{best:06d}"
    assert kept_steps("run") == kept
    assert export_checkpoint("run", "best", step="best").name == f"step_{best:06d}"


@pytest.mark.parametrize(
    ("scheduler", "factors"),
    [
        (None, [1, 1, 1]),
        ({"lr_decay_style": "linear", "lr_warmup_steps": 0}, [3 / 6, 2 / 6, 1 / 6]),
        ({"_target_": "torch.optim.lr_scheduler.MultiStepLR", "milestones": [2, 5], "gamma": 0.5}, [0.5, 0.5, 0.25]),
    ],
)
def test_a_new_rate_applies_on_resume_and_that_is_said(long_run, caplog, scheduler, factors):
    settings = {"output_dir": "run", "lr_scheduler": scheduler}
    long_run(step_scheduler__max_steps_this_run=3, **settings)
    # This attempt saves nothing, so the next finds the new rate in recipe.yaml and the old one in the checkpoint.
    with pytest.raises(ZeroDivisionError):
        long_run(optimizer__lr=0.5, callbacks__raise__step=4, **settings)
    assert "optimizer.lr was 0.01 and is now 0.5" in caplog.text
    rates = [line["lr"] for line in long_run(optimizer__lr=0.5, **settings).training[3:]]
    assert rates == pytest.approx([0.5 * factor for factor in factors])


def test_the_state_of_a_users_own_component_comes_back(long_run):
    settings = {"callbacks__sum": {"_target_": "tests.parts.RunningSum"}}
    long_run(output_dir="run", step_scheduler__max_steps_this_run=3, **settings)
    resumed, unbroken = long_run(output_dir="run", **settings), long_run(**settings)
    assert [line["own/sum"] for line in resumed.training] == [line["own/sum"] for line in unbroken.training]


def test_tied_embeddings_are_still_tied_after_a_resume_and_in_the_result(long_run):
    long_run(output_dir="run", step_scheduler__max_steps_this_run=3)
    for model in (long_run(output_dir="run").run.model, AutoModelForCausalLM.from_pretrained("run/model")):
        assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_checkpoint_from_a_stranger_runs_no_code(long_run):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    folder = long_run(step_scheduler__max_steps_this_run=2).folder / "checkpoints/step_000002"
    with (folder / "recipe.yaml").open("a") as recipe:
        recipe.write("transforms: {trap: {_target_: os.mkdir, path: sprung}}\n")
    (folder / "rank_0.safetensors").write_bytes(pickle.dumps(Trap()))
    (folder / "manifest.json").unlink()
    write_manifest(folder, {"step": 2}, {path.name: describe(path) for path in folder.iterdir()})
    with pytest.raises(RecipeError, match="not a readable safetensors file"):
        long_run(checkpoint__restore_from=folder)
    assert not Path("sprung").exists()


def test_restore_from_goes_on_from_another_runs_step_and_leaves_that_run_alone(long_run):
    source = long_run()
    before = folder_contents(source.folder)
    settings = {"output_dir": "fork", "checkpoint__restore_from": source.folder / "checkpoints/step_000002"}
    long_run(step_scheduler__max_steps_this_run=1, **settings)
    fork = long_run(**settings)
    assert [line["step"] for line in fork.training] == [3, 4, 5, 6] and len(fork.gradients) == 3
    assert_identical(fork.weights, source.weights)
    assert folder_contents(source.folder) == before
    with pytest.raises(RecipeError, match="restore_from would be ignored"):
        long_run(output_dir="fork", checkpoint__restore_from=source.folder)


@pytest.mark.parametrize("extent", ["weights", "weights_and_optimizer"])
def test_restore_from_starts_at_step_0_with_or_without_the_optimizers_state(train, extent):
    source = train()
    settings = {
        "optimizer": {"lr": 3e-3, "weight_decay": 0.0},
        "step_scheduler": {"max_steps": 1, "global_batch_size": 2},
    }
    ours = train(checkpoint={"restore_from": source.folder, "restore": extent}, **settings)
    assert_identical(ours.initial, source.weights)
    name, weight = next((name, value.clone()) for name, value in ours.initial.items() if value.ndim == 2)
    plain = torch.optim.AdamW([weight], lr=3e-3, weight_decay=0.0)
    if extent == "weights_and_optimizer":
        plain.state[weight] = source.run.optimizer.state[source.run.model.get_parameter(name)]
    weight.grad = ours.gradients[0][name]
    plain.step()
    torch.testing.assert_close(ours.weights[name], weight, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"step_scheduler__global_batch_size": 2}, "position in the data would then mean nothing"),
        ({"dataset__path": "other.jsonl"}, "set checkpoint.restore to"),
        ({"optimizer___target_": "torch.optim.SGD"}, "cannot use its state"),
        ({"peft": True}, "has other trained weights"),
        ({"checkpoint__restore_from": "absent"}, "names absent, where there is no whole checkpoint"),
    ],
)
def test_a_checkpoint_that_does_not_suit_the_new_run_is_refused(train, change, cause):
    write_jsonl(Path("other.jsonl"), [{"question": "a", "answer": "b"}] * 7)
    with pytest.raises(RecipeError, match=cause):
        train(output_dir="new", **{"checkpoint__restore_from": train().folder} | change)
    assert not Path("new").exists()


@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink])
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(long_run, caplog, damage):
    long_run(output_dir="run", step_scheduler__max_steps_this_run=4)
    damage(Path("run/checkpoints/step_000004/optimizer.safetensors"))
    assert_same_run(long_run(output_dir="run"), long_run())
    assert "step_000004 is damaged: optimizer.safetensors" in caplog.text
    assert Path("run/checkpoints/damaged_step_000004_1/model.safetensors").exists()


def test_a_changed_figure_in_the_manifest_counts_as_damage(long_run, caplog):
    long_run(output_dir="run", step_scheduler__max_steps_this_run=4)
    path = Path("run/checkpoints/step_000004/manifest.json")
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 3'))
    assert len(long_run(output_dir="run").gradients) == 4 and "step_000004 is damaged" in caplog.text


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
        ({"optimizer__eps": 1e-3}, "optimizer.eps was 1e-08 and is now 0.001. The optimizer's saved state"),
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
    Encoded({"plain": plain, "tensors": [shared, shared[1:]], "array": np.eye(2)}).write(Path("state"))
    state = read_state(Path("state"))
    assert repr(state["plain"]) == repr(plain) and np.array_equal(state["array"], np.eye(2))
    assert_identical(state["tensors"], [shared, shared[1:]])
    with pytest.raises(TrainingError, match="mine/thing has the type object"):
        Encoded({"mine": {"thing": object()}})


def test_runs_that_are_killed_at_random_moments_end_as_the_unbroken_one():
    result = subprocess.run(
        [sys.executable, ROOT / "benchmarks/soak.py", "--kills", "4"], capture_output=True, text=True
    )
    assert result.returncode == 0 and "4 of 4 ended bit-identical" in result.stdout, result.stdout + result.stderr


def test_a_run_stored_in_format_1_resumes(caplog):
    """tests/fixtures/format_1 must never be written again: it stands for the runs that users have."""
    shutil.copytree(ROOT / "tests/fixtures/format_1", "fixture")
    result = recipe_engine.run("fixture/run/recipe.yaml", {"step_scheduler.max_steps_this_run": None})
    assert result.summary["status"] == "finished"
    changed = [message.split()[0] for message in caplog.messages if "is now" in message]
    assert changed == ["step_scheduler.max_steps_this_run", "dataset.path", "validation_dataset.path"]
    assert export_checkpoint("fixture/run", "exported", step=3).name == "step_000003"
    losses = [line["loss"] for line in read_jsonl("fixture/run/training.jsonl")]
    assert losses == pytest.approx(json.loads(Path("fixture/unbroken_losses.json").read_text()), rel=1e-5)


def test_a_run_resumes_after_the_run_that_it_started_from_is_gone(train):
    train(output_dir="first")
    settings = {"output_dir": "second", "checkpoint": {"restore_from": "first", "restore": "weights"}}
    train(step_scheduler__max_steps_this_run=1, **settings)
    shutil.rmtree("first")
    assert train(**settings).summary["status"] == "finished"


def test_a_finished_run_refuses_a_rate_that_no_step_would_use(train):
    before = folder_contents(train(output_dir="run").folder)
    with pytest.raises(RecipeError, match=r"has finished, so it is left as it is: optimizer\.lr was"):
        train(output_dir="run", optimizer__lr=1e-5)
    assert folder_contents(Path("run").resolve()) == before


def test_a_new_length_reshapes_one_of_torchs_schedules_too(train):
    schedule = {"lr_scheduler": {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 0.01}}
    train(output_dir="run", step_scheduler__max_steps=4, **schedule)
    longer, whole = (train(step_scheduler__max_steps=9, **schedule, **more) for more in ({"output_dir": "run"}, {}))
    assert [line["lr"] for line in longer.training[4:]] == [line["lr"] for line in whole.training[4:]]


def test_scores_on_other_validation_data_are_not_compared(long_run, caplog):
    settings = {"output_dir": "run", "checkpoint__keep_best": 1, "callbacks__early_stopping": {"patience": 1}}
    easy = long_run(step_scheduler__max_steps_this_run=2, **settings).summary["best_validation"]
    harder = write_jsonl(Path("harder.jsonl"), [{"question": "Why?", "answer": "QZ~XJ^KV"}])
    summary = long_run(validation_dataset__path=harder, **settings).summary
    assert "earlier scores no longer count" in caplog.text and summary["step"] == 6
    assert summary["best_validation"]["val_loss"] > easy["val_loss"]
    assert summary["best_checkpoint"] == f"checkpoints/step_{summary['best_validation']['step']:06d}"
