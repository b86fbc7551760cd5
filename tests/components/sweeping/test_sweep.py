"""`recipe-run sweep` from the command line. Each run is a real process, and most are forked to skip the imports."""

import fcntl
import gc
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from recipe_components.sweeping import process
from recipe_engine.cli import main
from tests.helpers import ROOT, assert_identical, folder_contents, read_jsonl, write_jsonl

PARTS = """
import os, signal, time
from pathlib import Path
from recipe_engine import Callback

class Trouble(Callback):
    def __init__(self, kind: str = "fine", token: str = "", url: str = ""):
        self.kind, self.token = kind, token

    def after_step(self, run):
        if run.step != 1 or Path("mended").exists():
            return
        if self.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.kind == "raise":
            raise ZeroDivisionError(f"no good {self.token}")
        if self.kind == "edit":
            Path("tiny.yaml").write_text(Path("tiny.yaml").read_text() + "seed: 7")
        if self.kind in ("wait", "hang"):
            Path(f"{os.getpid()}.waits").touch()
            for _ in range(3000):
                if self.kind == "wait" and run.stop_signal:
                    break
                time.sleep(0.02)
                print("waiting", flush=True)
                if self.kind == "wait" and os.getppid() != self.parent:
                    break

    def on_start(self, run):
        self.parent = os.getppid()
"""
TINY = """
device: cpu
model: {_target_: recipe_components.models.GPT, hidden_size: 16, num_hidden_layers: 1, num_attention_heads: 2}
tokenizer: {_target_: recipe_components.models.ByteTokenizer}
dataset: {path: rows.jsonl}
validation_dataset: {path: held.jsonl}
optimizer: {lr: 1e-2}
step_scheduler: {global_batch_size: 2, max_steps: 3}
callbacks: {trouble: {_target_: "sweep_parts.py:Trouble"}}
"""
RATES = ("--optimizer.lr", "1e-3,1e-2")


def forked(words, environment=(), is_leader=False):
    """Return what looks like `subprocess.Popen` of the command, with its output on a pipe."""
    ours, theirs = os.pipe()

    def run():
        gc.freeze()  # A collection would copy all of the memory that it shares with the tests.
        os.close(ours)
        if is_leader:
            os.setsid()
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.environ.update(environment)
        for number in (1, 2):
            os.dup2(theirs, number)
        sys.stdout = sys.stderr = open(2, "w", buffering=1)  # noqa: SIM115
        sys.exit(main(list(words)))

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    os.close(theirs)
    child.stdout, child.poll = open(ours, "rb"), lambda: child.exitcode  # noqa: PTH123, SIM115
    child.send_signal = lambda number: os.kill(child.pid, number)
    return child


@pytest.fixture(autouse=True)
def files(in_empty_folder):
    Path("sweep_parts.py").write_text(PARTS)
    Path("tiny.yaml").write_text(TINY)
    for name in ("rows.jsonl", "held.jsonl"):
        write_jsonl(Path(name), [{"question": f"{n} and {n}?", "answer": str(2 * n)} for n in range(6)])
    yield
    sys.modules.pop("sweep_parts", None)


@pytest.fixture
def sweep(cli, monkeypatch):
    """Sweeps `tiny.yaml` into grid/. `started` has the folders for which a process was started."""
    started = []

    def start(words, environment):
        started.append(Path(json.loads(words[-1].partition("=")[2])).name)
        return forked(words, environment)

    def run(*words, output_dir="grid"):
        started.clear()
        result = cli("sweep", "tiny.yaml", *words, "--output_dir", output_dir)
        record = Path(output_dir, "sweep.jsonl")
        result.started, result.lines = list(started), read_jsonl(record) if result.status != 2 else None
        return result

    monkeypatch.setattr(process, "start", start)
    monkeypatch.setattr("plotly.offline.get_plotlyjs", lambda: "")  # Megabytes, in each report.
    assert cli("tiny.yaml", "output_dir=alone").status == 0  # It also imports all that the forks need.
    return run


def weights(folder):
    return load_file(Path(folder, "model/model.safetensors"))


def statuses(folder="grid"):
    return [line["status"] for line in read_jsonl(Path(folder, "sweep.jsonl"))]


def wait_for(condition):
    for _ in range(3000):
        if found := condition():
            return found
        time.sleep(0.02)
    pytest.fail("It never came to that.")


def waiting_runs(count):
    wait_for(lambda: len(list(Path().glob("*.waits"))) == count)
    return [psutil.Process(int(path.stem)) for path in Path().glob("*.waits")]


def has_ended(run):
    try:
        return run.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_run_is_an_ordinary_one_and_the_table_is_in_the_order_of_their_own_logs(sweep):
    folder = "a, b ${c} é"
    result = sweep(*RATES, "optimizer.betas=[0.9,0.999],[0.5,0.9]", "--devices", "cpu,cpu", output_dir=folder)
    assert result.status == 0 and "4 to train, 2 at a time" in result.err
    assert [list(line["overrides"].values()) for line in result.lines] == [
        [rate, betas] for rate in (1e-3, 1e-2) for betas in ([0.9, 0.999], [0.5, 0.9])
    ]
    names = [line["folder"] for line in result.lines]
    assert {path.name for path in Path(folder).iterdir() if path.is_dir()} == set(names)
    assert_identical(weights(Path(folder, names[2])), weights("alone"))
    losses = {name: read_jsonl(Path(folder, name, "validation.jsonl"))[-1]["val_loss"] for name in names}
    assert [line["metrics"]["val_loss"] for line in result.lines] == list(losses.values())
    best_first = sorted(names, key=losses.get)
    assert [row.split()[-2] for row in result.out.splitlines()[1:5]] == best_first
    assert f"The lowest val_loss: {folder}/{best_first[0]}\n" in result.out and "step 1/3" not in result.out
    assert all(name in Path(folder, "report.html").read_text() for name in names)
    assert "step 3/3" in Path(folder, f"{names[0]}.log").read_text()

    before = folder_contents(Path(folder, names[0]))
    again = sweep(
        *RATES, "optimizer.betas=[0.9,0.999],[0.5,0.9]", "--metric", "loss", "--mode", "max", output_dir=folder
    )
    assert (again.status, again.started, folder_contents(Path(folder, names[0]))) == (0, [], before)
    highest = max(names, key=lambda name: read_jsonl(Path(folder, name, "training.jsonl"))[-1]["loss"])
    assert f"The highest loss: {folder}/{highest}\n" in again.out


def test_the_first_evaluators_first_metric_decides_and_val_loss_breaks_its_ties(sweep):
    write_jsonl(Path("long.jsonl"), [{"question": name, "answer": "more than one token"} for name in "ab"])
    words = (*RATES, "evaluators.task={max_new_tokens: 1, path: long.jsonl}", "evaluators.more.metrics=[perplexity]")
    result = sweep(*words)
    scores = [read_jsonl(f"grid/{name}/evaluation_task.jsonl")[-1]["exact_match"] for name in ("lr-0.001", "lr-0.01")]
    assert scores == [0, 0] and "1  0 (0 to 0.658)" in result.out
    assert "The highest task/exact_match: grid/lr-0.01\n" in result.out
    assert "The lowest more/perplexity: grid/lr-0.01\n" in sweep(*words, "--metric", "more/perplexity").out


def test_finished_runs_are_kept_however_the_grid_is_widened_narrowed_or_moved(sweep):
    assert sweep(*RATES, "--seed", "1").started == ["lr-0.001", "lr-0.01"]
    assert sweep("--seed", "1", "--optimizer.lr", "0.01,0.1,0.001").started == ["lr-0.1"]
    assert sweep("--seed", "1,2", "--optimizer.lr", "0.01").started == ["seed-2"]
    Path("grid").rename("moved")
    # The first is AdamW's default, which the runs so far have had.
    wider = sweep("--optimizer.weight_decay", "0.01,0", "--seed", "2", output_dir="moved")
    assert wider.started == ["weight_decay-0"] and "lr-0.001" in wider.err and "lr-0.001" not in wider.out
    assert statuses("moved") == ["finished"] * 5
    Path("moved/sweep.jsonl").unlink()
    found_again = sweep(*RATES, "--seed", "1", output_dir="moved")
    assert (found_again.status, found_again.started) == (0, [])


def test_a_rerun_goes_on_under_a_change_that_a_run_allows_and_refuses_any_other(sweep):
    seeds = ("--seed", "1,2")
    sweep(*seeds)
    before = folder_contents(Path("grid"))
    for change, complaint in (("model.hidden_size=32", "was 16 and is now 32"), ("optimizer.lr=1", "both as choices")):
        refused = sweep("--seed", "3,1,2", change)
        assert (refused.status, refused.started) == (2, []) and refused.err.count(complaint) >= 1
    rows = Path("rows.jsonl").read_text()
    Path("rows.jsonl").write_text(rows.replace("and", "plus"))
    assert "its examples are not those" in sweep("--seed", "3,1,2").err
    Path("rows.jsonl").write_text(rows)
    assert folder_contents(Path("grid")) == before

    Path("held.jsonl").write_text(rows.replace("and", "plus"))
    assert "val_loss does not compare them fairly" in sweep("--seed", "1,3").err
    longer = sweep(*seeds, "--step_scheduler.max_steps", "4")
    assert longer.started == ["seed-1", "seed-2"] and "max_steps was 3 and is now 4" in longer.err
    assert [line["step"] for line in read_jsonl("grid/seed-2/training.jsonl")] == [1, 2, 3, 4]


def test_a_crash_or_a_kill_ends_only_its_own_run_which_the_same_command_tries_again(sweep):
    words = ("--callbacks.trouble.kind", "kill,raise,fine")
    result = sweep(*words)
    assert result.status == 1 and statuses() == ["failed", "failed", "finished"]
    assert "SIGKILL" in result.lines[0]["reason"] and "ZeroDivisionError: no good" in result.lines[1]["reason"]
    assert "2 of 3 runs did not finish. See grid/kind-kill.log, grid/kind-raise.log" in result.err
    assert "Traceback" in Path("grid/kind-raise.log").read_text() and "Traceback" not in result.err
    assert "grid/kind-fine\n" in result.out
    Path("mended").touch()
    again = sweep(*words)
    assert (again.status, again.started) == (0, ["kind-kill", "kind-raise"])


def test_a_run_that_refuses_its_data_has_the_refusal_as_its_reason(sweep):
    Path("bad.jsonl").write_text('{"question": "Why?", "answer": "So."}\n{"question": \n')
    result = sweep("--dataset.path", "bad.jsonl,rows.jsonl")
    assert statuses() == ["failed", "finished"] and "bad.jsonl:2" in result.lines[0]["reason"]


def test_a_run_that_stopped_early_is_done_and_one_that_ran_out_of_time_is_not(sweep):
    words = ("--optimizer.lr", "0,1e-2", "callbacks.early_stopping.patience=1", "step_scheduler.val_every_steps=1")
    words += ("step_scheduler.max_steps_this_run=2",)
    first = sweep(*words)
    assert first.status == 0 and statuses() == ["stopped_early", "stopped"] and "grid/lr-0\n" in first.out
    second = sweep(*words)
    assert second.started == ["lr-0.01"] and statuses() == ["stopped_early", "finished"]
    assert_identical(weights("grid/lr-0.01"), weights("alone"))


def test_a_stopped_run_with_no_checkpoint_is_set_aside_and_starts_over(sweep):
    sweep("checkpoint=null", "step_scheduler.max_steps_this_run=1")
    half_trained = weights("grid/run")
    assert sweep("checkpoint=null").status == 0
    assert_identical(weights("grid/run"), weights("alone"))
    assert_identical(weights("grid/run.kept"), half_trained)


def test_a_recipe_that_is_edited_meanwhile_does_not_reach_the_later_runs(sweep):
    result = sweep("--callbacks.trouble.kind", "edit,fine")
    assert result.started == ["kind-edit"] and "tiny.yaml was changed" in result.lines[1]["reason"]


def test_no_secret_is_written_or_shown_and_a_renewed_one_is_no_change(sweep):
    def words(secret):
        urls = ",".join(f"ftp://ann:{secret}@localhost/{name}" for name in "ab")
        return ("callbacks.trouble.url=" + urls, f"callbacks.trouble.token=t{secret[::-1]}")

    failed = sweep(*words("hunter2hunter"), "callbacks.trouble.kind=raise")
    assert failed.lines[0]["overrides"] == {"callbacks.trouble.url": "ftp://ann:***@localhost/a"}
    assert failed.lines[0]["reason"] == "ZeroDivisionError: no good ***"
    written = "".join(f"{path}{data}" for path, (data, _) in folder_contents(Path("grid")).items())
    assert all(secret not in written + failed.out + failed.err for secret in ("hunter2hunter", "retnuh2retnuh"))
    assert sweep(*words("hunter2hunter")).status == 0
    assert sweep(*words("swordfish99")).started == []


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--optimizer.lr", "1e-3,fast", "--seed", "1,2"], "With optimizer.lr=fast seed=1, optimizer.lr=fast seed=2: "),
        (["--optimizer.rl", "1,2"], "optimizer.rl is not an option"),
        (["--dataset.path", "rows.jsonl,gone.jsonl"], "With dataset.path=gone.jsonl: "),
        (["--optimizer.lr", "1e-3,0.001"], "Two runs would have the same recipe"),
        (["--seed", "1,2", "--seed", "3"], "Two runs would have the same recipe"),
        (["--seed", "1,", "2"], "`2` belongs to no key"),
        (["--seed", "1,,2"], "--seed has an empty choice"),
        (["--seed"], "--seed: the value is missing"),
        ([f"--key{at}=1,2,3,4,5,6,7,8,9,10" for at in range(12)], "1,000,000,000,000 runs"),
        (["--callbacks.trouble.token", "hunter,2"], "comma in a secret"),
        (["--callbacks.trouble.url", "ftp://ann:hunter,2@localhost"], "comma in a secret"),
        ([*RATES, "--checkpoint.remote", "memory://runs"], "would resume from the other's checkpoints"),
        ([*RATES, "--metric", "accuracy"], "They give loss, val_loss, val_perplexity."),
        ([*RATES, "--metric", "task/exact_match"], "which these runs do not give"),
        ([*RATES, "--metric", "val_loss", "validation_dataset=null"], "which these runs do not give"),
        ([*RATES, "--metric", "contains", "evaluators.task.metrics=[contains]"], "Did you mean task/contains?"),
        ([*RATES, "--metric", "task/chrf", "evaluators.task.metrics=[contains]"], "which these runs do not give"),
        ([*RATES, "--devices", "0,1"], "as cuda:0,cuda:1"),
        ([*RATES, "--devices", "cpu,cuda:0"], "several types"),
        ([*RATES, "--devices", "cuda:99"], "this machine has only"),
        ([*RATES, "--devices", "cpu", "--device", "cpu"], "Give one of them"),
        ([*RATES, "--device", "cuda:0,cuda:1"], "name them in --devices"),
    ],
)
def test_bad_input_is_refused_before_any_run_starts(cli, words, complaint):
    result = cli("sweep", "tiny.yaml", "--output_dir", "grid", *words)
    assert (result.status, result.out, result.err.count(complaint)) == (2, "", 1) and "hunter" not in result.err
    assert not Path("grid").exists()


def test_a_folder_that_is_in_use_or_holds_something_else_is_left_alone(sweep, cli):
    for name, file in (("notes", "a.txt"), ("own", "sweep.jsonl"), ("busy", ".hidden")):
        Path(name).mkdir()
        Path(name, file).write_text('{"mine": 1}\n')
    fcntl.flock(lock := os.open("busy", os.O_RDONLY), fcntl.LOCK_EX)
    before = folder_contents(Path())
    complaints = {"alone": "is a run's folder", "notes": "holds a.txt", "own": "sweep.jsonl:1", "busy": "is in use"}
    for folder, complaint in (complaints | {"tiny.yaml": "as a folder"}).items():
        result = sweep(*RATES, output_dir=folder)
        assert result.status == 2 and complaint in result.err
    os.close(lock)
    assert folder_contents(Path()) == before and "needs --output_dir" in cli("sweep", "tiny.yaml", *RATES).err


def test_a_sweep_needs_neither_the_report_extra_nor_validation(sweep, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    result = sweep("validation_dataset=null")
    assert result.status == 0 and "'.[report]'" in result.err and "The lowest loss" in result.out
    assert not Path("grid/report.html").exists()


def test_a_metric_that_no_run_turns_out_to_give_is_named_after_the_table(sweep):
    result = sweep("--metric", "val_los")
    assert result.status == 2 and result.err.count("Did you mean val_loss?") == 2 and "finished" in result.out


WAITING = ("sweep", "tiny.yaml", "--seed", "1,42,3", "--devices", "cpu,cpu", "--output_dir", "grid")


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_on_a_signal_each_run_saves_and_stops_and_the_same_command_goes_on(sweep, cli, send, number):
    leader = forked([*WAITING, "callbacks.trouble.kind=wait"], is_leader=True)
    runs = waiting_runs(2)
    assert statuses() == ["running", "running", "waiting"] and "is in use" in cli(*WAITING).err
    send(leader.pid, number)
    leader.join(60)
    assert leader.exitcode == 128 + number and all(map(has_ended, runs))
    assert statuses() == ["stopped", "stopped", "waiting"] and Path("grid/seed-42/checkpoints/step_000001").is_dir()
    if number == signal.SIGTERM:  # Both leave the same behind.
        return
    Path("mended").touch()
    assert cli(*WAITING, "callbacks.trouble.kind=wait").status == 0 and statuses() == ["finished"] * 3
    assert Path("grid/seed-42.log").read_text().count("step 1/3") == 1
    assert_identical(weights("grid/seed-42"), weights("alone"))


def test_a_second_ctrl_c_ends_runs_that_do_not_stop(sweep):
    leader = forked([*WAITING, "callbacks.trouble.kind=hang"], is_leader=True)
    runs = waiting_runs(2)
    leader.send_signal(signal.SIGINT)
    assert any(b"Ctrl-C leaves at once" in line for line in leader.stdout)
    leader.send_signal(signal.SIGINT)
    leader.join(30)
    assert leader.exitcode == 130 and all(map(has_ended, runs)) and statuses() == ["stopped", "stopped", "waiting"]


def test_a_run_saves_and_stops_when_its_sweep_is_killed_outright():
    """The run is not forked here, so this is also the test of the command that starts one."""
    words = ["sweep", "tiny.yaml", "callbacks.trouble.kind=wait", "output_dir=a, b"]
    leader = forked(words, {"PYTHONPATH": f"{ROOT}:{ROOT / 'components'}"}, is_leader=True)
    (run,) = waiting_runs(1)
    leader.kill()
    wait_for(lambda: has_ended(run))
    summary = json.loads(Path("a, b/run/summary.json").read_text())
    assert summary["status"] == "stopped" and list(Path("a, b/run/checkpoints").glob("step_*"))
