"""Kills runs at random moments, reruns each to its end, and compares it with the unbroken run.

Two in three get SIGKILL, half of them aimed into a save. The others get SIGHUP, and must lose no step. Every other
round, the run has stopped once before and has a file of the user's in its model/. Any further arguments are a recipe
and its overrides; by default, small recipes on one and two ranks take turns. Each rank is a process of its own, forked
from one that has done the imports. Linux only.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from measuring import read_rows

OFTEN = ["step_scheduler={max_steps: 6, ckpt_every_steps: 1, val_every_steps: 3}", "checkpoint.keep_last=1"]
SELDOM = ["step_scheduler={max_steps: 6, ckpt_every_steps: null, val_every_steps: 3}", "checkpoint.keep_last=1"]
NOISY = ["model.config.attention_dropout=0.1", "dataset.max_rows=12", "validation_dataset.max_rows=4"]
RECIPES = [
    (1, ["smoke/full", *OFTEN, *NOISY]),
    (1, ["smoke/lora_swap", *OFTEN, *NOISY, "checkpoint.background=true"]),
    (1, ["smoke/full_swap", *OFTEN, *NOISY, "checkpoint.keep_best=1"]),
    (1, ["smoke/full", *OFTEN, *NOISY, "checkpoint.background=true", "checkpoint.remote=${output_dir}_copy"]),
    (1, ["smoke/full", *SELDOM, *NOISY]),
    (2, ["smoke/full", *OFTEN, *NOISY, "distributed.dp_shard_size=2"]),
    (2, ["smoke/lora_swap", *OFTEN, *NOISY, "distributed.dp_replicate_size=2", "checkpoint.background=true"]),
]
TIMINGS = ("timestamp", "tps", "mem", "swap/")
PRELOADED = [
    *(f"recipe_components.{name}" for name in ("checkpoint", "loggers", "swap", "execution", "objectives", "kernels")),
    *("recipe_engine.launch", "recipe_engine.cli.commands", "peft", "torch.distributed.fsdp", "torch._dynamo"),
    "transformers.models.llama.modeling_llama",
]
PROCESSES = multiprocessing.get_context("forkserver")
SECONDS_TO_END = 600


def train(words: list[str], folder: Path, variables: dict[str, str]) -> None:
    from recipe_engine.cli import main

    os.environ.update(variables)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The soak itself may run under nohup.
    with folder.with_suffix(".log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.exit(main([*words, f"output_dir={folder}"]))


def end(ranks: list[BaseProcess], seconds: float) -> list[int | None]:
    deadline = monotonic() + seconds
    for rank in ranks:
        rank.join(max(deadline - monotonic(), 0))
        rank.kill()
        rank.join()
    return [rank.exitcode for rank in ranks]


@dataclass
class Case:
    """A recipe, with what its unbroken run gave. `folder` has the run and any remote copy."""

    rank_count: int
    words: list[str]
    folder: Path
    expected: dict[str, Any] = field(default_factory=dict)
    seconds: dict[bool, float] = field(default_factory=dict)

    @property
    def run(self) -> Path:
        return self.folder / "now/run"

    def prepare(self) -> None:
        self.reset(has_stopped=False)
        end(self.start("step_scheduler.max_steps_this_run=3"), SECONDS_TO_END)
        if not (self.run / "model").exists():
            sys.exit(self.run.with_suffix(".log").read_text())
        (self.run / "model/notes.txt").write_text("the user's own")
        self.run.parent.rename(self.folder / "stopped")
        for has_stopped in (True, False):
            self.reset(has_stopped)
            started = monotonic()
            self.expected, self.seconds[has_stopped] = self.finish(), monotonic() - started

    def reset(self, has_stopped: bool) -> None:
        shutil.rmtree(self.run.parent, ignore_errors=True)
        if has_stopped:
            shutil.copytree(self.folder / "stopped", self.run.parent)
        self.run.parent.mkdir(parents=True, exist_ok=True)

    def start(self, *overrides: str) -> list[BaseProcess]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
        job |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(self.rank_count))
        own = (job | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(self.rank_count))
        ranks = [PROCESSES.Process(target=train, args=([*self.words, *overrides], self.run, item)) for item in own]
        for rank in ranks:
            rank.start()
        return ranks

    def finish(self) -> dict[str, Any]:
        """Run to the end, and return all that must be the same as in the unbroken run."""
        if any(end(self.start(), SECONDS_TO_END)):
            return {"failure": self.run.with_suffix(".log").read_text()}
        newest = max(self.run.glob("checkpoints/step_*"))
        files = [*self.run.glob("model/*.safetensors"), *newest.glob("*.safetensors")]
        outcome: dict[str, Any] = {str(path): hashlib.sha256(path.read_bytes()).digest() for path in files}
        for path in self.run.glob("*.jsonl"):
            rows = read_rows(path)
            outcome[path.name] = [{key: row[key] for key in row if not key.startswith(TIMINGS)} for row in rows]
        result = sorted(path.name for path in self.run.glob("model/*") if path.name != "notes.txt")
        kept = sorted(path.name for path in self.run.glob("checkpoints/*"))
        return outcome | {
            "summary": json.loads((self.run / "summary.json").read_text()),
            "checkpoints": kept,
            "model": result,
        }

    def kill(self, number: signal.Signals, into_save: bool, has_stopped: bool, chance: random.Random) -> str:
        """Return where the signal fell. A run that ends before it comes is begun again."""
        while True:
            self.reset(has_stopped)
            ranks, log = self.start(), self.run / "training.jsonl"
            ranks[0].join(chance.uniform(0, self.seconds[has_stopped]))
            while into_save and ranks[0].is_alive() and not any(self.run.glob("checkpoints/.*.partial")):
                sleep(0.001)
            sleep(into_save * chance.uniform(0, 0.01))
            # A hang-up reaches every rank. A kill takes one, and the others are left to notice, as under torchrun.
            for rank in ranks if number == signal.SIGHUP else [chance.choice(ranks)]:
                if rank.pid and rank.is_alive():
                    os.kill(rank.pid, number)
            if {-number, 128 + number} & set(end(ranks, SECONDS_TO_END if number == signal.SIGHUP else 2)):
                break
        if number == signal.SIGHUP:
            taken = log.read_text().count("\n") if log.exists() else 0
            if taken and not (self.run / f"checkpoints/step_{taken:06d}").exists():
                return "LOSING STEPS"
            return "with steps to save" if taken > 3 * has_stopped else "before a step"
        if any(self.run.glob("checkpoints/.*")):
            return "while saving or pruning"
        if any(self.run.glob(".model*")):
            return "while writing the result"
        is_running = (self.run / "summary.json").exists() and '"running"' in (self.run / "summary.json").read_text()
        return "while training" if is_running else "while starting or ending"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="another for each sitting")
    parser.add_argument("--nproc-per-node", type=int, default=1, help="for a recipe of your own")
    arguments, own_recipe = parser.parse_known_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    PROCESSES.set_forkserver_preload(PRELOADED)
    recipes = [(arguments.nproc_per_node, own_recipe)] if own_recipe else RECIPES
    chance, places, failures = random.Random(arguments.seed), Counter[str](), 0
    with tempfile.TemporaryDirectory() as root:
        cases = [Case(*recipe, Path(root, str(index))) for index, recipe in enumerate(recipes[: arguments.kills])]
        for case in cases:
            case.prepare()
        for kill in range(arguments.kills):
            case, turn = cases[kill % len(cases)], kill // len(cases)
            number, has_stopped = signal.SIGHUP if turn % 3 == 2 else signal.SIGKILL, turn % 2 == 1
            place = case.kill(number, turn % 3 == 0, has_stopped, chance)
            places[f"{number.name} {place}"] += 1
            places["on several ranks"] += case.rank_count > 1
            outcome, expected = case.finish(), case.expected
            differing = [key for key in expected | outcome if outcome.get(key) != expected.get(key)]
            differing += ["the user's file"] * (has_stopped and not (case.run / "model/notes.txt").exists())
            if differing or place == "LOSING STEPS":
                failures += 1
                print(f"Kill {kill + 1}, {number.name} {place}, of {case.words}: {outcome.get('failure') or differing}")
                print(f"Its folder is kept as {shutil.move(case.run.parent, tempfile.mkdtemp(prefix='soak'))}")
            if (kill + 1) % 50 == 0 or kill + 1 == arguments.kills:
                tally = json.dumps(dict(sorted(places.items())))
                print(f"{kill + 1 - failures} of {kill + 1} ended bit-identical. {tally}", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
