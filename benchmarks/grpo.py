"""GRPO with LoRA: recipe-run and TRL take steps in turn, on the same prompts in the same order.

    python benchmarks/grpo.py --data GSM8K
    python benchmarks/grpo.py --model HuggingFaceTB/SmolLM2-1.7B-Instruct --trl --swap-memory 2 --max-new-tokens 16

With a budget, ours runs with it and without swap, and the two adapters are compared.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

from measuring import HERE, Measured, Pipes, plan_and_measure, print_table, read_rows, taking_turns, within, write_rows
from preferences import measure_trl
from safetensors.torch import load_file
from speed import LEARNING_RATE, one_round

GROUP_SIZE = 8
TRL_SETTINGS = {f"batch-{size}": {"per_device_train_batch_size": size} for size in (2, 4, 8, 16, 32)}
TRL_SETTINGS |= {
    f"{name}-{variant}": own | more
    for name, own in TRL_SETTINGS.items()
    for variant, more in {
        "compiled": {"torch_compile": True},
        "static": {"cache_implementation": "static"},
        "continuous": {"use_transformers_continuous_batching": True},
    }.items()
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=HERE.parent / "examples/largest/train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--trl", nargs="*", choices=TRL_SETTINGS, default=["batch-4", "batch-8"])
    parser.add_argument("--swap-memory", type=float, metavar="GIB", help="also run ours under this budget")
    parser.add_argument("--global-batch-size", type=int, default=4, help="prompts")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--steps", type=int, default=4, help="the first is not counted")
    return parser.parse_args()


def run_ours(
    arguments: argparse.Namespace, rows: Path, budget: float | None, kept: Path, folder: Path, pipes: Pipes
) -> Measured:
    settings = {
        "output_dir": folder,
        "device": "cpu",
        "precision": arguments.precision,
        "model.pretrained_model_name_or_path": arguments.model,
        "objective._target_": "recipe_components.objectives.GRPO",
        "peft": "{rank: 16, alpha: 32}",
        "dataset.path": rows,
        "rollouts": f"{{group_size: {GROUP_SIZE}, max_new_tokens: {arguments.max_new_tokens}, log_samples_every: 0}}",
        "rollouts.rewards.checksum": f"{HERE}/rewards.py:checksum",
        "optimizer.lr": LEARNING_RATE,
        "step_scheduler.global_batch_size": arguments.global_batch_size,
        # A budget may lower an automatic size, and with that change the order of the sums.
        **({"step_scheduler.local_batch_size": 1} if arguments.swap_memory else {}),
        "callbacks.export": "true",
    }
    words = [f"{key}={value}" for key, value in settings.items()] + (within(budget, "cpu") if budget else [])
    measured = plan_and_measure([HERE / "speed.yaml", *words, taking_turns(pipes)], folder)
    (folder / "model/adapter_model.safetensors").rename(kept)
    return measured


def run_trl(arguments: argparse.Namespace, rows: Path, name: str, folder: Path, pipes: Pipes) -> Measured:
    settings = {"num_generations": GROUP_SIZE, "max_completion_length": arguments.max_new_tokens}
    settings |= TRL_SETTINGS[name] | {"shuffle_dataset": False}
    return measure_trl("GRPO", arguments, arguments.precision, settings, rows, folder, pipes)


def main() -> None:
    arguments = parse_arguments()
    found = read_rows(arguments.data)[: arguments.steps * arguments.global_batch_size]
    budgets = {"recipe-run": None} | ({"recipe-run, swapped": arguments.swap_memory} if arguments.swap_memory else {})
    with tempfile.TemporaryDirectory() as folder:
        prompts = [{"prompt": [{"role": "user", "content": row["question"]}]} for row in found]
        rows = write_rows(Path(folder, "prompts.jsonl"), prompts)
        trainers = {f"TRL, {name}": partial(run_trl, arguments, rows, name) for name in arguments.trl}
        ours = {name: partial(run_ours, arguments, rows, own, Path(folder, name)) for name, own in budgets.items()}
        runs = one_round(trainers | ours, takes_turns=True)
        adapters = [load_file(Path(folder, name)) for name in ours]
    times = {name: [step["turn/seconds"] for step in run.steps[1:] or run.steps] for name, run in runs.items()}
    best = min((statistics.median(times[name]) for name in trainers), default=None)
    print_table(
        [
            {
                "": name,
                "Seconds a step (range)": f"{statistics.median(own):.1f} ({min(own):.1f} to {max(own):.1f})",
                "Speed / TRL's best": f"{best / statistics.median(own):.2f}" if best else "",
                "Tokens a reply": f"{statistics.mean(step['rollouts/reply_length'] for step in runs[name].steps):.1f}",
                **runs[name].memory_columns,
            }
            for name, own in times.items()
        ]
    )
    for swapped in adapters[1:]:
        gap = max(float((own - swapped[name]).abs().max()) for name, own in adapters[0].items())
        print(f"The largest difference between the two adapters is {gap:.3g}.")


if __name__ == "__main__":
    main()
