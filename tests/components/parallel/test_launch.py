"""Starting, stopping and losing the ranks of a job, as a user would."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.components.parallel.launching import environment, finish, start, torchrun
from tests.helpers import ROOT, assert_identical, free_port, kept_steps

RECIPE_RUN = [sys.executable, "-m", "recipe_engine"]
ENDLESS = "step_scheduler.max_steps=100000"


def words(overrides):
    return [f"{key}={json.dumps(value)}" for key, value in overrides.items()]


def on_rank_1(does, **options):
    return {"callbacks__one": {"_target_": "tests.components.parallel.parts.OnOneRank", "does": does, **options}}


def summary(folder="run"):
    return json.loads(Path(folder, "summary.json").read_text())


def two_nodes(recipe, overrides, *options):
    """Their outputs and exit statuses."""
    port = free_port()
    nodes = [
        start(
            *torchrun(1, "--nnodes", 2, "--node-rank", node, *options, port=port),
            *RECIPE_RUN[1:],
            recipe,
            *words(overrides),
        )
        for node in range(2)
    ]
    return [finish(node) for node in nodes], [node.returncode for node in nodes]


def wait_for_a_step(process):
    log = Path("run/training.jsonl")
    while not (log.exists() and log.stat().st_size):
        assert process.poll() is None, finish(process)
        time.sleep(0.1)


def test_a_signal_to_the_launcher_saves_and_stops_all_ranks(recipe, settings):
    job = start(*RECIPE_RUN, recipe, "--nproc-per-node", 2, "output_dir=run", *words(settings()), ENDLESS)
    wait_for_a_step(job)
    job.send_signal(signal.SIGTERM)
    output = finish(job)
    assert job.returncode == 143 and "Traceback" not in output
    assert output.count("step 1/") == output.count("Go on: recipe-run run/recipe.yaml --nproc-per-node 2") == 1
    assert summary()["distributed"]["dp_shard_size"] == 2 and kept_steps("run") == [summary()["step"]]


def test_a_refusal_on_every_rank_is_shown_once(recipe, settings):
    job = start(*RECIPE_RUN, recipe, "--nproc-per-node", 2, *words(settings(peft__target_modules=["vproj"])))
    output = finish(job)
    assert job.returncode == 2 and "Traceback" not in output and output.count("matches nothing") == 1


def test_two_nodes_restart_a_killed_worker_and_end_on_the_unbroken_weights(recipe, settings, alone, assert_same_result):
    """With no output_dir, so that the restart must find its run again."""
    overrides = settings(
        step_scheduler__ckpt_every_steps=1, **on_rank_1("die", step=3, once=str(Path("died").resolve()))
    )
    outputs, statuses = two_nodes(recipe, overrides, "--max-restarts", 1)
    assert statuses == [0, 0] and "Resuming from" in outputs[0] and "step 1/3" not in outputs[1]
    (restarted,) = Path("outputs/tiny").iterdir()
    assert_same_result(restarted, alone(settings()))
    unbroken = start(*RECIPE_RUN, recipe, "--nproc-per-node", 2, "output_dir=run", *words(settings()))
    assert "Finished 3 steps" in finish(unbroken) and unbroken.returncode == 0
    assert_identical(*(load_file(Path(folder, "model/model.safetensors")) for folder in (restarted, "run")))


def test_the_error_of_a_rank_on_another_node_is_shown_on_both(recipe, settings):
    outputs, statuses = two_nodes(recipe, settings(output_dir="run", **on_rank_1("raise")))
    assert all(statuses) and all("Rank 1 failed: ZeroDivisionError" in output for output in outputs)
    assert "1 / 0" in outputs[1] and summary()["reason"] == "rank 1: ZeroDivisionError: division by zero"


def test_a_rank_that_hangs_ends_the_job_after_the_time_out(recipe, settings):
    overrides = settings(output_dir="run", distributed__timeout_minutes=0.1, **on_rank_1("hang"))
    overrides["callbacks.signals"] = None  # Or torchrun would wait another 30 seconds for it to save.
    job = start(*RECIPE_RUN, recipe, "--nproc-per-node", 2, *words(overrides))
    output = finish(job)
    assert (
        job.returncode == 1 and "silent for distributed.timeout_minutes (0.1)" in output and "Traceback" not in output
    )


@pytest.mark.skipif(sys.platform != "linux", reason="SLURM and `realpath -m` are Linux's")
def test_the_slurm_example_saves_and_queues_itself_again_when_its_time_is_near(recipe, settings, tmp_path):
    """With stand-ins for srun and scontrol."""
    for name, script in (("srun", 'exec "$@"'), ("scontrol", 'echo "$@" >> asked; echo 127.0.0.1')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    slurm = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "1", "RANKS_PER_NODE": "1", "PORT": str(free_port()), "PATH": path}
    job = start(
        "bash", ROOT / "examples/slurm.sbatch", recipe, "run", *words(settings()), ENDLESS, env=environment() | slurm
    )
    wait_for_a_step(job)
    job.send_signal(signal.SIGUSR1)
    finish(job)
    assert job.returncode == 0 and summary()["status"] == "stopped" and kept_steps("run") == [summary()["step"]]
    assert Path("asked").read_text().endswith("requeue 7\n") and not list(tmp_path.glob("*.stop.*"))
