import json
import os
import pty
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from recipe_components.models import device_memory
from recipe_engine import Callback, RecipeError, load_recipe
from tests.helpers import ROOT, assert_same_run, kept_steps, read_jsonl
from tests.parts import Recorder


@pytest.fixture(autouse=True)
def without_nohup():
    usual = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, usual)


@pytest.fixture
def at_step(monkeypatch):
    """Do something in the middle of a step, once."""

    def arrange(step, action):
        waiting = [action]
        monkeypatch.setattr(Recorder, "before_step", lambda _, run: run.step == step and waiting and waiting.pop()())

    return arrange


def assert_stopped(step, reason):
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["status"], summary["step"], kept_steps("run")[-1]) == ("stopped", step, step)
    assert reason in summary["reason"]
    return shlex.split(summary["resume_command"])[1:]


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name
)
def test_a_signal_saves_and_stops_and_the_run_resumes_bit_for_bit(long_run, at_step, number):
    usual = signal.getsignal(number)
    at_step(3, lambda: signal.raise_signal(number))
    with pytest.raises(SystemExit) as ended:
        long_run(output_dir="run")
    assert ended.value.code == 128 + number and signal.getsignal(number) is usual
    assert_stopped(3, number.name)
    assert_same_run(long_run(output_dir="run"), long_run())


def test_under_nohup_a_hang_up_stops_nothing(train, at_step):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    at_step(1, lambda: signal.raise_signal(signal.SIGHUP))
    assert train().summary["status"] == "finished"


def test_a_closed_pipe_saves_and_stops_whoever_writes_to_it(long_run, at_step, monkeypatch):
    reading, writing = os.pipe()
    with monkeypatch.context() as patch, os.fdopen(writing, "w") as pipe, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(sys, "stderr", pipe)
        at_step(3, lambda: (os.close(reading), print("a callback's own line", flush=True)))
        long_run(output_dir="run")
    assert ended.value.code == 141 and assert_stopped(3, "pipe") and Path("run/model/model.safetensors").exists()
    assert_same_run(long_run(output_dir="run"), long_run())


def test_a_closed_terminal_saves_and_stops_a_job_with_data_workers(recipe):
    ours, theirs = pty.openpty()
    # As a terminal's own shell does, so that closing it sends the signal.
    program = "import os; os.login_tty(0); from recipe_engine.cli import main; raise SystemExit(main())"
    words = ["output_dir=run", "dataloader.num_workers=1", "step_scheduler.max_steps=5000", "callbacks.recorder=null"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TERM": "xterm"}
    with subprocess.Popen([sys.executable, "-c", program, recipe, *words], stdin=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        while b"tok/s" not in screen:
            screen += os.read(ours, 65536)
        os.close(ours)
    assert process.returncode == 129 and Path("run/model/model.safetensors").exists()
    assert_stopped(read_jsonl("run/training.jsonl")[-1]["step"], "SIGHUP")


def test_a_second_ctrl_c_leaves_at_once(cli, recipe, at_step):
    at_step(2, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert cli(recipe, "output_dir=run").status == 130
    assert len(Recorder.latest.gradients) == 1 and kept_steps("run") == []


def test_a_signal_before_the_first_step_leaves_a_run_that_can_start_again(long_run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Recorder, "after_validation", lambda *_: signal.raise_signal(signal.SIGTERM))
        long_run(output_dir="run")
    assert_same_run(long_run(output_dir="run"), long_run())


class SignalsTheWholeJob(Callback):
    def before_step(self, run):
        if run.step == 2:
            sender = "import os, signal; signal.signal(15, signal.SIG_IGN); os.killpg(0, 15)"
            subprocess.run([sys.executable, "-c", sender], check=True)


def test_sigterm_to_a_whole_job_with_data_workers_ends_in_a_checkpoint_and_status_143(recipe):
    words = ["output_dir=run", "dataloader.num_workers=1", "step_scheduler.max_steps=50"]
    command = [
        sys.executable,
        "-m",
        "recipe_engine",
        recipe,
        *words,
        f"callbacks.x._target_={__file__}:SignalsTheWholeJob",
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        command, env=environment, start_new_session=True, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 143 and "Traceback" not in result.stderr, result.stderr
    assert "Go on: recipe-run run/recipe.yaml" in result.stdout
    assert_stopped(2, "SIGTERM")


def test_a_stop_file_stops_the_run_and_the_summarys_command_resumes_it(cli, recipe, at_step):
    at_step(2, Path("run/STOP").touch)
    assert cli(recipe, "output_dir=run").status == 0
    assert "Finished 3 steps" in cli(*assert_stopped(2, "STOP appeared")).out


def test_a_stop_file_outside_the_run_is_left_for_other_runs(train, tmp_path):
    (tmp_path / "halt").touch()
    assert train(callbacks__stop_file__path=tmp_path / "halt").summary["step"] == 1 and (tmp_path / "halt").exists()


def test_a_save_file_forces_one_checkpoint_and_the_run_goes_on(train, at_step):
    at_step(1, Path("run/SAVE").touch)
    assert train(output_dir="run").summary["status"] == "finished" and kept_steps("run") == [1, 3]


def test_the_time_limit_stops_before_the_step_that_would_pass_it(train, monkeypatch):
    clock = [0]
    monkeypatch.setattr(Recorder, "before_step", lambda _, run: clock.append(60 * run.step))
    for module in ("recipe_components.callbacks.limits", "recipe_engine.recipe"):
        monkeypatch.setattr(f"{module}.monotonic", lambda: clock[-1])
    train(output_dir="run", callbacks__time_limit__minutes=3.5, step_scheduler__max_steps=9)
    assert_stopped(3, "time limit of 3.5 minutes")


def test_the_memory_limit_watches_the_process(train):
    held = psutil.Process().memory_info().rss
    assert train(callbacks__memory_limit={"max_process": 4 * held, "max_percent": 100}).summary["status"] == "finished"
    train(output_dir="run", callbacks__memory_limit={"max_process": held // 4, "max_percent": 100})
    assert_stopped(1, "the process holds")


def test_the_memory_limit_watches_the_jobs_control_group_without_its_cached_files(train, monkeypatch, at_step):
    job = Path("groups/job").resolve()
    (job / "task").mkdir(parents=True)
    Path("own").write_text("0::/job/task\n")
    for name, text in {"max": "1000", "current": "999", "stat": "anon 500\ninactive_file 499"}.items():
        (job / f"memory.{name}").write_text(text)
    monkeypatch.setattr(device_memory, "_CGROUPS", job.parent)
    monkeypatch.setattr(device_memory, "_OWN_CGROUP", Path("own"))
    at_step(2, lambda: (job / "memory.stat").write_text("anon 999"))
    train(output_dir="run", callbacks__memory_limit__max_percent=99)
    assert_stopped(2, "host memory is 100% full")


def test_early_stopping_counts_across_a_resume_and_a_rerun_stays_stopped(long_run, cli):
    settings = {
        "output_dir": "run",
        "objective": {"_target_": "tests.parts.Scripted", "figures": [9, 9.5, 5, 4.95, 6, 1, 1]},
        "step_scheduler": {"max_steps": 6, "val_every_steps": 1},
        "callbacks__early_stopping": {"metric": "figure", "patience": 2, "min_delta": 0.1},
    }
    long_run(step_scheduler__max_steps_this_run=3, **settings)
    long_run(**settings)
    assert not long_run(**settings).gradients
    assert "Finished 6 steps" in cli(*assert_stopped(4, "figure has not improved in 2 validations")).out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"callbacks.early_stopping": {}}, "Set step_scheduler.val_every_steps"),
        ({"callbacks.early_stopping": {}, "validation_dataset": None}, "needs a validation set"),
        ({"checkpoint": {"keep_best": 1, "best_split": "valid"}}, "Did you mean validation?"),
        ({"checkpoint.best_mode": "max"}, "has no effect without keep_best"),
        ({"checkpoint.restore": "weights"}, "has no effect without restore_from"),
    ],
)
def test_a_setting_that_could_never_act_is_refused(change, cause):
    with pytest.raises(RecipeError, match=cause):
        load_recipe("smoke/full", change)


def test_a_metric_that_validation_does_not_give_is_refused_before_the_first_step(long_run):
    with pytest.raises(RecipeError, match=r"is val_los, which .* Did you mean val_loss"):
        long_run(callbacks__early_stopping__metric="val_los")
    assert not Recorder.latest.gradients
