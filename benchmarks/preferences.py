"""DPO with LoRA: recipe-run and TRL take steps in turn, on the same pairs in the same order.

    python benchmarks/preferences.py --data GSM8K
    python benchmarks/preferences.py --model HuggingFaceTB/SmolLM2-1.7B-Instruct --trl --swap-memory 1.5

Rows with `question` and `answer` become pairs in which the next row's answer is the rejected one.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from measuring import (
    HERE,
    Measured,
    Pipes,
    measure,
    plan_and_measure,
    print_table,
    read_rows,
    taking_turns,
    within,
    write_rows,
)
from speed import LEARNING_RATE, one_round

TRL_SETTINGS = {f"batch-{size}": {"per_device_train_batch_size": size} for size in (1, 2, 4, 8)}
TRL_SETTINGS |= {f"{name}-compiled": own | {"torch_compile": True} for name, own in TRL_SETTINGS.items()}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=HERE.parent / "examples/pairs/train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trl", nargs="*", choices=TRL_SETTINGS, default=["batch-2", "batch-4"])
    parser.add_argument("--swap-memory", type=float, metavar="GIB", help="run ours under this budget")
    parser.add_argument("--global-batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=6, help="the first is not counted")
    return parser.parse_args()


def pairs_in(path: Path) -> list[dict[str, Any]]:
    if "chosen" in (rows := read_rows(path))[0]:
        return rows
    return [
        {"prompt": [{"role": "user", "content": row["question"]}]}
        | {
            side: [{"role": "assistant", "content": own["answer"]}]
            for side, own in (("chosen", row), ("rejected", other))
        }
        for row, other in pairwise(rows)
    ]


def run_ours(arguments: argparse.Namespace, rows: Path, folder: Path, pipes: Pipes | None) -> Measured:
    settings = {
        "output_dir": folder,
        "device": "cpu",
        "model.pretrained_model_name_or_path": arguments.model,
        "objective._target_": "recipe_components.objectives.DPO",
        "peft": "{rank: 16, alpha: 32}",
        "dataset.path": rows,
        "optimizer.lr": LEARNING_RATE,
        "step_scheduler.global_batch_size": arguments.global_batch_size,
    }
    words = [f"{key}={value}" for key, value in settings.items()] + ([taking_turns(pipes)] if pipes else [])
    budget = within(arguments.swap_memory, "cpu") if arguments.swap_memory else []
    return plan_and_measure([HERE / "speed.yaml", *words, *budget], folder)


def run_trl(arguments: argparse.Namespace, rows: Path, name: str, folder: Path, pipes: Pipes | None) -> Measured:
    return measure_trl("DPO", arguments, "fp32", TRL_SETTINGS[name], rows, folder, pipes)


def measure_trl(
    trainer: str,
    arguments: argparse.Namespace,
    precision: str,
    settings: Mapping[str, Any],
    rows: Path,
    folder: Path,
    pipes: Pipes | None,
) -> Measured:
    """Run one of TRL's trainers with LoRA on the CPU, and with no recomputation, which is on by default and slower."""
    job = {"model": arguments.model, "device": "cpu", "precision": precision, "byte_tokenizer": False, "lora": True}
    job |= {"global_batch_size": arguments.global_batch_size, "lr": LEARNING_RATE, "trainer": trainer, "pipes": pipes}
    job |= {"settings": {**settings, "gradient_checkpointing": False}, "rows": rows, "output_dir": folder}
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    return measure([sys.executable, HERE / "trl_run.py", json.dumps(job, default=str)], folder, env=environment)


def main() -> None:
    arguments = parse_arguments()
    size = arguments.global_batch_size
    with tempfile.TemporaryDirectory() as folder:
        rows = write_rows(Path(folder, "pairs.jsonl"), pairs_in(arguments.data)[: arguments.steps * size])
        trainers = {f"TRL, {name}": partial(run_trl, arguments, rows, name) for name in arguments.trl}
        runs = one_round(trainers | {"recipe-run": partial(run_ours, arguments, rows)}, takes_turns=True)
    speeds = {name: [size / step["turn/seconds"] for step in run.steps[1:] or run.steps] for name, run in runs.items()}
    best = max((statistics.median(speeds[name]) for name in trainers), default=None)
    print_table(
        [
            {
                "": name,
                "Pairs/s (range)": f"{statistics.median(own):.3f} ({min(own):.3f} to {max(own):.3f})",
                "/ TRL's best": f"{statistics.median(own) / best:.2f}" if best else "",
                **runs[name].memory_columns,
                "First loss": f"{runs[name].steps[0]['loss']:.4f}",
                "Last loss": f"{runs[name].steps[-1]['loss']:.4f}",
            }
            for name, own in speeds.items()
        ]
    )


if __name__ == "__main__":
    main()
