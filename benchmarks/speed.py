"""recipe-run and TRL in turn, each run a process of its own, on the same model, rows, batch, precision and optimizer.

Any further arguments are overrides for our runs. On a GPU, with no download:

    python benchmarks/speed.py --device cuda --precision bf16 --llama-8b-shape --modes lora
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from measuring import (
    BYTES,
    HERE,
    LLAMA_8B_SHAPE,
    RECIPE_RUN,
    Measured,
    Pipes,
    in_turns,
    measure,
    plan_and_measure,
    print_table,
    random_model,
    random_rows,
    taking_turns,
    within,
    write_rows,
)

# It takes the run's folder, and its pipes if it is to take turns.
Trainer = Callable[[Path, Pipes | None], Measured]

LEARNING_RATE = 1e-4
_NO_RECOMPUTATION = {"gradient_checkpointing": False}
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "batch-1": {"per_device_train_batch_size": 1, **_NO_RECOMPUTATION},
    "batch-1-compiled": {"per_device_train_batch_size": 1, "torch_compile": True, **_NO_RECOMPUTATION},
    "batch-2-padding-free": {"per_device_train_batch_size": 2, "padding_free": True, **_NO_RECOMPUTATION},
    "batch-4-padding-free": {"per_device_train_batch_size": 4, "padding_free": True, **_NO_RECOMPUTATION},
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=HERE.parent / "examples/data/train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--modes", nargs="+", choices=["lora", "full"], default=["lora", "full"])
    parser.add_argument("--trl", nargs="*", choices=TRL_SETTINGS, default=["defaults", "batch-1"])
    parser.add_argument("--local-batch-sizes", nargs="*", help="ours (default: auto, or 1 for the 8B shape)")
    parser.add_argument("--swap-memory", type=float, metavar="GIB", help="also run ours under this budget")
    parser.add_argument("--swap-batch-sizes", nargs="+", type=int, default=[1], help="of those runs")
    parser.add_argument("--in-turns", action="store_true", help="start all at once, and have them take steps in turn")
    parser.add_argument("--busy", action="store_true", help="in turns, also run ours beside a busy process")
    parser.add_argument("--compile", action="store_true", help="also run ours compiled")
    parser.add_argument("--global-batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=5, help="the first is not counted")
    parser.add_argument("--rounds", type=int, default=1, help="repeats of our runs and of TRL's best")
    parser.add_argument("--system-prompt", type=int, default=0, metavar="TOKENS", help="put before every row")
    parser.add_argument("--llama-8b-shape", action="store_true", help="random weights, and random rows of --tokens")
    parser.add_argument("--tokens", type=int, default=4096)
    arguments, overrides = parser.parse_known_args()
    if arguments.busy and not arguments.in_turns:
        parser.error("--busy needs --in-turns.")
    if arguments.local_batch_sizes is None:
        arguments.local_batch_sizes = [1] if arguments.llama_8b_shape else ["auto"]
    return argparse.Namespace(**vars(arguments), overrides=overrides)


def tokenized_rows(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Both trainers get the same tokens and labels, so that only training is compared."""
    count = arguments.steps * arguments.global_batch_size
    if arguments.llama_8b_shape:
        return random_rows(count, arguments.tokens)
    source = [f"model.pretrained_model_name_or_path={arguments.model}", f"dataset.path={arguments.data}"]
    printed = subprocess.check_output([*RECIPE_RUN, "data", HERE / "speed.yaml", "--json", *source], text=True)
    rows = [json.loads(line) for line in printed.splitlines()]
    # Later rows serve as the prompt's worked examples.
    prompt = [token for row in rows[count:] for token in row["input_ids"]][: arguments.system_prompt]
    if len(rows) < count or len(prompt) < arguments.system_prompt:
        sys.exit(f"{arguments.data} has too few rows. Lower --steps or --system-prompt.")
    unlabelled = [-100] * len(prompt)
    return [{"input_ids": prompt + row["input_ids"], "labels": unlabelled + row["labels"]} for row in rows[:count]]


def run_ours(
    arguments: argparse.Namespace,
    mode: str,
    rows: Path,
    local_batch_size: int | str,
    folder: Path,
    pipes: Pipes | None,
    more: Sequence[str] = (),
    is_busy: bool = False,
) -> Measured:
    model = [f"model.pretrained_model_name_or_path={arguments.model}", *[BYTES] * arguments.llama_8b_shape]
    settings = {
        "output_dir": folder,
        "device": arguments.device,
        "precision": arguments.precision,
        "peft": "{rank: 16, alpha: 32}" if mode == "lora" else "null",
        "dataset.path": rows,
        "optimizer.lr": LEARNING_RATE,
        "step_scheduler.global_batch_size": arguments.global_batch_size,
        "step_scheduler.local_batch_size": local_batch_size,
    }
    words = [f"{key}={value}" for key, value in settings.items()] + ([taking_turns(pipes, is_busy)] if pipes else [])
    return plan_and_measure([HERE / "speed.yaml", *model, *more, *words, *arguments.overrides], folder)


def run_trl(
    arguments: argparse.Namespace, mode: str, rows: Path, name: str, folder: Path, pipes: Pipes | None
) -> Measured:
    job = {key: getattr(arguments, key) for key in ("model", "device", "precision", "global_batch_size")} | {
        "byte_tokenizer": arguments.llama_8b_shape,
        "lora": mode == "lora",
        "lr": LEARNING_RATE,
        "settings": TRL_SETTINGS[name],
        "rows": str(rows),
        "output_dir": str(folder),
        "pipes": pipes,
    }
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    return measure([sys.executable, HERE / "trl_run.py", json.dumps(job)], folder, env=environment)


def matmul_limit(arguments: argparse.Namespace, mode: str, rows: list[dict[str, Any]]) -> float:
    """Tokens per second if each token passed the blocks' matrices, and each label token the head, at the top rate."""
    command = [sys.executable, HERE / "matmul_limit.py", arguments.model, arguments.device, arguments.precision]
    found = json.loads(subprocess.check_output(command))
    labels = [label for row in rows[arguments.global_batch_size :] or rows for label in row["labels"]]
    labelled = sum(label != -100 for label in labels) / len(labels)
    # Two operations for each weight in the forward pass, two for the input's gradient, and two for its own.
    return found["flops"] / ((4 if mode == "lora" else 6) * (found["in_blocks"] + labelled * found["in_head"]))


def report(mode: str, runs: dict[str, list[Measured]], limit: float, has_starts: bool) -> None:
    speeds = {name: statistics.median(tps for run in own for tps in run.speeds) for name, own in runs.items()}
    best = max((tps for name, tps in speeds.items() if name.startswith("TRL")), default=None)
    print(f"{mode}: the matmul limit is {limit:,.0f} tokens/s\n")
    print_table(
        [
            {
                mode: name,
                "Tokens/s": f"{speeds[name]:,.0f}",
                "In each step": " ".join(f"{tps:,.0f}" for run in own for tps in run.speeds),
                "/ TRL's best": f"{speeds[name] / best:.2f}" if best else "",
                "/ limit": f"{speeds[name] / limit:.0%}",
                **max(own, key=lambda run: run.peak_gib).memory_columns,
                "Start, s": f"{statistics.median(run.seconds_before_first_step for run in own):.1f}" * has_starts,
                "First loss": f"{own[0].steps[0]['loss']:.5f}",
                "Last loss": f"{own[0].steps[-1]['loss']:.5f}",
            }
            for name, own in runs.items()
        ]
    )


def trainers_for(arguments: argparse.Namespace, mode: str, rows: Path) -> dict[str, Trainer]:
    ours, trl = (partial(run, arguments, mode, rows) for run in (run_ours, run_trl))
    trainers: dict[str, Trainer] = {f"TRL, {name}": partial(trl, name) for name in arguments.trl}
    for size in arguments.local_batch_sizes:
        trainers[f"recipe-run, batch {size}"] = partial(ours, size)
        if arguments.busy:
            trainers[f"recipe-run, batch {size}, beside a busy process"] = partial(ours, size, is_busy=True)
        if arguments.compile:
            trainers[f"recipe-run, batch {size}, compiled"] = partial(ours, size, more=["compile=true"])
    for size in arguments.swap_batch_sizes if arguments.swap_memory else ():
        budget = within(arguments.swap_memory, arguments.device)
        trainers[f"recipe-run, batch {size}, in {arguments.swap_memory:g} GiB"] = partial(ours, size, more=budget)
    return trainers


def one_round(trainers: dict[str, Trainer], takes_turns: bool) -> dict[str, Measured]:
    def run(trainer: Trainer, pipes: Pipes | None) -> Measured:
        with tempfile.TemporaryDirectory() as folder:
            return trainer(Path(folder, "run"), pipes)

    if not takes_turns:
        return {name: run(trainer, None) for name, trainer in trainers.items()}
    with tempfile.TemporaryDirectory() as folder:
        results = in_turns([partial(run, trainer) for trainer in trainers.values()], Path(folder))
    return dict(zip(trainers, results, strict=True))


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    rows = tokenized_rows(arguments)
    for mode in arguments.modes:
        trainers = trainers_for(arguments, mode, write_rows(folder / "rows.jsonl", rows))
        runs: dict[str, list[Measured]] = {name: [] for name in trainers}
        limits = []
        for _ in range(arguments.rounds):
            limits.append(matmul_limit(arguments, mode, rows))
            for name, result in one_round(trainers, arguments.in_turns).items():
                runs[name].append(result)
            trl = sorted((name for name in trainers if name.startswith("TRL")), key=lambda name: runs[name][0].tps)
            trainers = {name: trainer for name, trainer in trainers.items() if name not in trl[:-1]}
        report(mode, runs, max(limits), has_starts=not arguments.in_turns)


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.llama_8b_shape:
            arguments.model = str(random_model(LLAMA_8B_SHAPE, Path(folder)))
        compare(arguments, Path(folder))


if __name__ == "__main__":
    main()
