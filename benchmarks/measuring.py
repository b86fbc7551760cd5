"""What the benchmarks share. It imports no torch, so that a measured process has the machine to itself."""

import json
import os
import random
import statistics
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from time import time
from typing import Any

import psutil

HERE = Path(__file__).parent
RECIPE_RUN = [sys.executable, "-m", "recipe_engine"]
LLAMA_8B_SHAPE = HERE / "llama3_8b_shape"
BYTES = "tokenizer._target_=recipe_components.models.ByteTokenizer"

Pipes = dict[str, str]


@dataclass
class Measured:
    """A run's training.jsonl, and when its process was started."""

    steps: list[dict[str, Any]]
    started: float
    planned_gib: float = 0.0

    @property
    def speeds(self) -> list[float]:
        """Without the first step, which warms up, unless it is the only one."""
        return [
            step["num_tokens_per_step"] / step["turn/seconds"] if "turn/seconds" in step else step["tps"]
            for step in self.steps[1:] or self.steps
        ]

    @property
    def tps(self) -> float:
        return statistics.median(self.speeds)

    @property
    def peak_gib(self) -> float:
        return self.steps[-1]["mem"]

    @property
    def memory_columns(self) -> dict[str, str]:
        planned = f"{self.planned_gib:.2f} ({self.planned_gib / self.peak_gib - 1:+.0%})" if self.planned_gib else ""
        return {"Peak, GiB": f"{self.peak_gib:.2f}", "Planned": planned}

    @property
    def seconds_before_first_step(self) -> float:
        first = self.steps[0]
        ended = datetime.fromisoformat(first["timestamp"]).timestamp()
        return ended - first["num_tokens_per_step"] / first["tps"] - self.started


def measure(command: Sequence[object], folder: Path, **process_options: Any) -> Measured:
    """Run a command that writes training.jsonl in `folder`."""
    started = time()
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr, **process_options)
    return Measured(read_rows(folder / "training.jsonl"), started)


def plan_and_measure(words: Sequence[object], folder: Path, **process_options: Any) -> Measured:
    """Run a recipe, after asking `recipe-run plan` how much memory that will take."""
    planned = json.loads(subprocess.check_output([*RECIPE_RUN, "plan", *map(str, words), "--json"]))
    print(f"planned: {planned['memory']}", file=sys.stderr)
    return replace(
        measure([*RECIPE_RUN, *words], folder, **process_options), planned_gib=planned["memory"]["needed"] / 2**30
    )


def in_turns(runs: Sequence[Callable[[Pipes], Measured]], folder: Path) -> list[Measured]:
    """Start all runs at once. Each is given the arguments of its `TakeTurns`."""
    pipes = [folder / f"turn_{index}" for index in range(len(runs))]
    for pipe in pipes:
        os.mkfifo(pipe)
    descriptors = [os.open(pipe, os.O_RDWR) for pipe in pipes]

    def take_part(index: int) -> Measured:
        following = (index + 1) % len(runs)
        try:
            return runs[index]({"own": str(pipes[index]), "next_run": str(pipes[following])})
        except BaseException:  # The next run must not wait for one that has failed.
            os.write(descriptors[following], b"." * 1000)
            raise

    os.write(descriptors[0], b".")
    with ThreadPoolExecutor(len(runs)) as pool:
        return list(pool.map(take_part, range(len(runs))))


def taking_turns(pipes: Pipes, is_busy: bool = False) -> str:
    """Return the override for a run of ours."""
    return "callbacks.turns=" + json.dumps({"_target_": f"{HERE / 'turns.py'}:TakeTurns", "is_busy": is_busy, **pipes})


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def random_rows(count: int, length: int) -> list[dict[str, Any]]:
    """Tokens that any tokenizer has, all of them labels."""
    chance = random.Random(0)
    rows = (chance.choices(range(3, 259), k=length) for _ in range(count))
    return [{"input_ids": row, "labels": row} for row in rows]


def random_model(shape: Path, folder: Path, is_hollow: bool = False) -> Path:
    """Write a model of that shape with random weights in `folder`, unless it is there."""
    path = folder / shape.name
    if not path.exists():
        subprocess.run(
            [sys.executable, HERE / ("hollow_model.py" if is_hollow else "random_model.py"), shape, path], check=True
        )
    return path


def within(budget_gib: float, device: str) -> list[str]:
    """Return the overrides for a swap budget. A GPU is also made to refuse more."""
    cap = f"transforms.cap={{_target_: {HERE / 'gpu_cap.py'}:GpuCap, gib: {budget_gib}}}"
    return [f"swap.memory={budget_gib}GiB", *[cap] * (device != "cpu")]


@contextmanager
def dropping_cached_pages(seconds: float) -> Iterator[None]:
    """Every so many seconds, drop those of the large files that we or our children have open, named or not."""
    done = threading.Event()

    def drop() -> None:
        while not done.wait(seconds):
            for process in (psutil.Process(), *psutil.Process().children()):
                with suppress(OSError):
                    for link in Path(f"/proc/{process.pid}/fd").iterdir():
                        if link.is_file() and link.stat().st_size > 2**26:
                            with link.open("rb") as file:
                                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    threading.Thread(target=drop, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def print_table(rows: Sequence[dict[str, str]]) -> None:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n", flush=True)
