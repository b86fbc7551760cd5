"""How processor time and peak memory grow from a usual size to ten times that: rows, row length, steps, checkpoints.

Each size has a process of its own, which trains a tiny model, resumes the run for one more step, and writes its report.
Each stage is first done at the smallest size, and what that costs is taken out. A ratio up to 10 is in proportion.
"""

import argparse
import json
import logging
import random
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import chdir
from functools import partial
from pathlib import Path
from time import process_time
from typing import Any

from measuring import print_table, random_rows, write_rows

Overrides = dict[str, Any]

TINY = {
    "model.config.num_hidden_layers": 1,
    "model.config.max_position_embeddings": 2**16,
    "dataset": {"path": "rows.jsonl", "cache_dir": "cache", "num_workers": 1},
    "validation_dataset": None,
    "step_scheduler": {"global_batch_size": 1, "local_batch_size": 1, "max_steps": 2},
    "output_dir": "run",
    "device": "cpu",
}
# Below these, a ratio would be one of noise.
LEAST_SECONDS, LEAST_MIB = 0.1, 2


def words(count: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(["the", "sum", "of", "seven", "and", "is", "twelve,"], k=count))


def on(rows: Iterable[dict[str, Any]]) -> Overrides:
    write_rows(Path("rows.jsonl"), rows)
    return {}


def packed_rows(count: int) -> Overrides:
    rows = ({"question": words(5 + seed % 7, seed), "answer": words(1 + seed % 31, -seed)} for seed in range(count))
    return on(rows) | {"dataloader.pack_length": 512}


def long_texts(characters: int) -> Overrides:
    return on([{"text": (words(1000, 0) * (characters // 1000 + 1))[:characters]}]) | {"dataset.max_length": 256}


def long_conversations(messages: int) -> Overrides:
    turns = [{"role": ("user", "assistant")[at % 2], "content": words(100, at)} for at in range(messages)]
    return on([{"messages": turns}] * 4) | {"dataset.max_length": 1024}


def long_examples(tokens: int) -> Overrides:
    return on(random_rows(4, tokens))


def steps(count: int) -> Overrides:
    validating = {"validation_dataset": TINY["dataset"] | {"max_rows": 1}, "step_scheduler.val_every_steps": 20}
    return on(random_rows(64, 16)) | validating | {"step_scheduler.max_steps": count}


def checkpoints(count: int) -> Overrides:
    """Half of them are kept, so that there are ever more to choose among, and some to prune."""
    every_step = {"step_scheduler.val_every_steps": 1, "step_scheduler.ckpt_every_steps": 1}
    return steps(count) | every_step | {"checkpoint": {"keep_last": count // 2, "keep_best": 2}}


CASES: dict[str, tuple[Callable[[int], Overrides], int]] = {
    "rows": (packed_rows, 10_000),
    "characters": (long_texts, 1_000_000),
    "messages": (long_conversations, 100),
    "tokens": (long_examples, 2048),
    "steps": (steps, 500),
    "checkpoints": (checkpoints, 100),
}


def seconds_in(folder: Path, work: Callable[[], object]) -> float:
    with chdir(folder):
        started = process_time()
        work()
        return process_time() - started


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def added_cost(case: str, size: int, scratch: Path) -> dict[str, float]:
    """Return the seconds of each stage, and the peak of training and resuming, beyond those of the smallest size."""
    import torch

    import recipe_engine
    from recipe_components.report.page import write_report

    torch.set_num_threads(1)  # Threads that wait for work would count as time.
    logging.disable(logging.WARNING)
    folders, costs = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(3)], []
    for folder, own in zip(folders, (2, 2, size), strict=True):  # The first pays for the imports.
        with chdir(folder):
            overrides = TINY | CASES[case][0](own)
        further = overrides | {"step_scheduler.max_steps": overrides.get("step_scheduler.max_steps", 2) + 1}
        training, resume = (partial(recipe_engine.run, "smoke/full", settings) for settings in (overrides, further))
        costs.append(
            {"Training": seconds_in(folder, training), "Resume": seconds_in(folder, resume), "Peak": peak_mib()}
        )
    for folder, cost in zip(folders, costs, strict=True):  # Last, since its fixed peak would hide a small run's.
        cost["Report"] = seconds_in(folder, partial(write_report, [Path("run")], Path("report.html")))
    _, fixed, measured = costs
    return {name: max(cost - fixed[name], 0) for name, cost in measured.items()}


def growth(usual: float, tenfold: float, least: float, digits: int) -> str:
    ratio = f" ({tenfold / usual:.1f})" if usual >= least else ""
    return f"{usual:.{digits}f} → {tenfold:.{digits}f}{ratio}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--one-size", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one_size:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(added_cost(arguments.cases[0], arguments.one_size, Path(scratch))))
        return
    table = []
    for case in arguments.cases:
        sizes, command = (CASES[case][1], 10 * CASES[case][1]), [sys.executable, __file__, "--cases", case]
        outputs = (subprocess.check_output([*command, "--one-size", str(size)]) for size in sizes)
        usual, tenfold = (json.loads(output.splitlines()[-1]) for output in outputs)
        peak = growth(usual.pop("Peak"), tenfold["Peak"], LEAST_MIB, 0)
        times = {f"{stage}, s": growth(usual[stage], tenfold[stage], LEAST_SECONDS, 2) for stage in usual}
        table.append({"Size": f"{sizes[0]:,} → {sizes[1]:,} {case}", **times, "Peak, MiB": peak})
    print_table(table)


if __name__ == "__main__":
    main()
