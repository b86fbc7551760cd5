"""Peak memory and speed of LoRA with and without layer swap, each run a process of its own.

Any further arguments are overrides for every run.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path


def measure(swap: str, overrides: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "recipe_engine", "llama_sft", f"output_dir={folder}", f"swap={swap}"]
        subprocess.run([*command, *overrides], check=True, stdout=subprocess.DEVNULL)
        steps = [json.loads(line) for line in Path(folder, "training.jsonl").read_text().splitlines()]
    return {
        "peak": steps[-1]["mem"],
        "tps": statistics.median(step["tps"] for step in steps),
        "loss": steps[-1]["loss"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--prefetch", type=int, nargs="+", default=[1])
    arguments, extra = parser.parse_known_args()
    overrides = [
        f"model.pretrained_model_name_or_path={arguments.model}",
        f"dataset.path={arguments.data}",
        f"step_scheduler.max_steps={arguments.steps}",
        "step_scheduler.local_batch_size=1",
        "activation_checkpointing=true",
        "validation_dataset=null",
        "lr_scheduler=null",
        *extra,
    ]
    results = {"resident": measure("null", overrides)}
    results |= {f"prefetch {depth}": measure(f"{{prefetch: {depth}}}", overrides) for depth in arguments.prefetch}
    resident = results["resident"]
    print("| | Peak, GiB | Peak / resident | Tokens/s | Speed / resident | Last loss |\n|---|---|---|---|---|---|")
    for name, result in results.items():
        memory = f"{result['peak']:.2f} | {result['peak'] / resident['peak']:.2f}"
        print(
            f"| {name} | {memory} | {result['tps']:.1f} | {result['tps'] / resident['tps']:.2f} | {result['loss']!r} |"
        )


if __name__ == "__main__":
    main()
