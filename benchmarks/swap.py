"""Peak memory and step time under layer swap, each run a process of its own. Linux only.

A run with a budget is capped at it by RLIMIT_DATA. Unless --warm is given, the page cache of a run's files is
dropped twice a second, or in the tight case every five, so that its reads reach the disk. Any further arguments are
overrides for every run.
"""

import argparse
import hashlib
import os
import resource
import statistics
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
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


class Bench:
    def __init__(self, arguments: argparse.Namespace, overrides: list[str], folder: Path) -> None:
        self.arguments = arguments
        self.folder = folder
        self.seconds_between_drops = 0.5
        self.common = [f"device={arguments.device}", "validation_dataset=null", "lr_scheduler=null"]
        self.common += ["evaluators=null", *overrides]
        self.model = [f"model.pretrained_model_name_or_path={arguments.model}"]
        if Path(arguments.model).is_dir() and not any(Path(arguments.model).glob("*.safetensors")):
            self.model = [f"model.pretrained_model_name_or_path={random_model(Path(arguments.model), folder)}", BYTES]
        self.data = [f"dataset.path={arguments.data}", f"step_scheduler.max_steps={arguments.steps}"]

    def rows_of(self, tokens: int, steps: int, per_step: int = 1) -> list[str]:
        """Each row is a micro-batch."""
        path = write_rows(self.folder / f"rows_{per_step}.jsonl", random_rows(steps * per_step, tokens))
        batch = f"step_scheduler={{max_steps: {steps}, global_batch_size: {per_step}, local_batch_size: 1}}"
        return [f"dataset.path={path}", "dataset.max_length=null", batch]

    def run(self, name: str, words: list[str], budget_gib: float | None = None) -> dict[str, Any]:
        options = {}
        if budget_gib:
            words = [*words, *within(budget_gib, self.arguments.device)]
        if budget_gib and self.arguments.device == "cpu":
            cap = round(budget_gib * 2**30)
            options["preexec_fn"] = lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
        with tempfile.TemporaryDirectory(dir=self.folder) as output, self.reading_from_disk():
            command = ["llama_sft", f"output_dir={output}", *words, *self.common]
            result = plan_and_measure(command, Path(output), **options)
            adapter = Path(output, "model/adapter_model.safetensors")
            digest = hashlib.sha256(adapter.read_bytes()).hexdigest()[:12] if adapter.exists() else ""
        last = result.steps[-1]
        return {
            "Run": name,
            **result.memory_columns,
            "Tokens/s": f"{result.tps:.1f}",
            "Stalled": f"{last.get('swap/stall_s', 0) * last['tps'] / last['num_tokens_per_step']:.0%}",
            "From disk, GiB": f"{(resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - before) / 2**21:.0f}",
            "Last loss": repr(last["loss"]),
            "Adapter": digest,
        }

    def lora_on(self, shape: Path, budget_gib: float, *words: str, is_hollow: bool = False) -> list[dict[str, Any]]:
        model = [f"model.pretrained_model_name_or_path={random_model(shape, self.folder, is_hollow)}", BYTES]
        settings = [*model, "peft={rank: 8, alpha: 16}", *self.rows_of(128, self.arguments.steps), *words]
        return [self.run(f"{shape.name}, LoRA, {budget_gib} GiB", settings, budget_gib)]

    def case_8b(self) -> list[dict[str, Any]]:
        return self.lora_on(LLAMA_8B_SHAPE, 1.5 if self.arguments.device == "cpu" else 4)

    def case_70b(self) -> list[dict[str, Any]]:
        return self.lora_on(HERE / "llama3_70b_shape", 4, is_hollow=True)

    def case_experts(self) -> list[dict[str, Any]]:
        """With Adam's state, an adapter on the experts as well would take 4.7 GiB."""
        attention = "peft.target_modules=[q_proj, k_proj, v_proj, o_proj]"
        return self.lora_on(HERE / "qwen3_30b_a3b_shape", 2, attention, is_hollow=True)

    def case_long_row(self) -> list[dict[str, Any]]:
        words = [*self.rows_of(16384, self.arguments.steps), "model.config.max_position_embeddings=16384"]
        return [self.run("135M, LoRA, a row of 16,384 tokens, 1.5 GiB", words, 1.5)]

    def case_lora(self) -> list[dict[str, Any]]:
        words = [*self.model, *self.data, "step_scheduler.local_batch_size=2"]
        return [self.run("LoRA, resident", [*words, "swap=null"]), self.run("LoRA, 1.3 GiB", words, 1.3)]

    def case_qlora(self) -> list[dict[str, Any]]:
        words = [*self.model, *self.data, f"quantization.cache_dir={self.folder / 'quantized'}"]
        return [self.run("QLoRA, resident", [*words, "swap=null"]), self.run("QLoRA, 1.3 GiB", words, 1.3)]

    def case_full(self) -> list[dict[str, Any]]:
        words = [*self.model, *self.data, "peft=null", "checkpoint=null", "optimizer.lr=1e-5"]
        return [self.run("Full AdamW, 1.5 GiB", words, 1.5)]

    def case_overhead(self) -> list[dict[str, Any]]:
        """The first round warms up, and is not counted."""
        rows = self.rows_of(self.arguments.tokens, self.arguments.rounds + 1)
        words = [*self.model, *rows, "activation_checkpointing=true", "checkpoint=null", "callbacks.export=null"]
        swaps = {"resident": "null", "prefetch 1": "{prefetch: 1}", "prefetch 0": "{prefetch: 0}"}
        return self.beside_the_first({name: [*words, f"swap={swap}"] for name, swap in swaps.items()})

    def case_tight(self) -> list[dict[str, Any]]:
        """The first round warms up, and is not counted."""
        self.seconds_between_drops = 5  # Or what is read ahead into the cache would be gone before its use.
        steps = f"step_scheduler.max_steps={self.arguments.rounds + 1}"
        words = [*self.model, *self.data, steps, "checkpoint=null", "callbacks.export=null"]
        tight = within(1.4, self.arguments.device)
        return self.beside_the_first({"resident": [*words, "swap=null"], "1.4 GiB": [*words, *tight]})

    def beside_the_first(self, runs: dict[str, list[str]]) -> list[dict[str, Any]]:
        results, table = self.run_in_turns(list(runs.values())), []
        for name, result in zip(runs, results, strict=True):
            steps, resident = result.steps[1:], results[0].steps[1:]
            ratios = [ours["turn/seconds"] / other["turn/seconds"] for ours, other in zip(steps, resident, strict=True)]
            seconds = statistics.mean(step["turn/seconds"] for step in steps)
            table.append(
                {
                    "Run": name,
                    "Step, s": f"{seconds:.1f}",
                    "Time / resident": f"{statistics.median(ratios):.3f}",
                    "In each round": " ".join(f"{ratio:.2f}" for ratio in ratios),
                    "Stalled": f"{statistics.mean(step.get('swap/stall_s', 0) for step in steps) / seconds:.0%}",
                    "From disk, GiB": f"{statistics.mean(step['turn/disk_bytes'] for step in steps) / 2**30:.2f}",
                    **result.memory_columns,
                    "Last loss": repr(steps[-1]["loss"]),
                }
            )
        return table

    def case_together(self) -> list[dict[str, Any]]:
        """Eight short micro-batches a step. The first round warms up, and is not counted."""
        words = [*self.model, *within(1.5, self.arguments.device), "checkpoint=null", "callbacks.export=null"]
        eight, one = ([*words, *self.rows_of(64, self.arguments.rounds + 1, count)] for count in (8, 1))
        runs = {"eight, together": eight, "eight, one at a time": [*eight, "swap.microbatches=1"], "one": one}
        checkouts = {len(runs): self.arguments.release} if self.arguments.release else {}
        runs |= {"eight, in the release": eight} if checkouts else {}
        results, table = self.run_in_turns(list(runs.values()), checkouts), []
        for name, result in zip(runs, results, strict=True):
            seconds, first = ([step["turn/seconds"] for step in own.steps[1:]] for own in (result, results[0]))
            table.append(
                {
                    "Micro-batches": name,
                    "Step, s": f"{statistics.median(seconds):.1f}",
                    "Time / together": " ".join(f"{a / b:.2f}" for a, b in zip(seconds, first, strict=True)),
                    "Blocks read, GiB": f"{result.steps[-1]['swap/read_bytes'] / 2**30:.2f}",
                    "From disk, GiB": f"{result.steps[-1]['turn/disk_bytes'] / 2**30:.2f}",
                    "Stalled": f"{result.steps[-1]['swap/stall_s'] / seconds[-1]:.0%}",
                    **result.memory_columns,
                    "Last loss": repr(result.steps[-1]["loss"]),
                }
            )
        return table

    def run_in_turns(self, runs: list[list[str]], checkouts: dict[int, Path] | None = None) -> list[Measured]:
        """`checkouts` has the folder of another version of the source, for the runs that are to use one."""

        def take_part(index: int, pipes: Pipes) -> Measured:
            output = self.folder / f"run_{index}"
            words = ["llama_sft", f"output_dir={output}", *runs[index], taking_turns(pipes), *self.common]
            if checkout := (checkouts or {}).get(index):
                environment = os.environ | {"PYTHONPATH": str(checkout.resolve() / "components")}
                return measure([*RECIPE_RUN, *words], output, cwd=checkout, env=environment)
            return plan_and_measure(words, output)

        with self.reading_from_disk():
            return in_turns([partial(take_part, index) for index in range(len(runs))], self.folder)

    @contextmanager
    def reading_from_disk(self) -> Iterator[None]:
        done = threading.Event()
        if not self.arguments.warm:
            threading.Thread(target=drop_cached_pages, args=(done, self.seconds_between_drops), daemon=True).start()
        try:
            yield
        finally:
            done.set()


def drop_cached_pages(done: threading.Event, seconds: float) -> None:
    """Of the large files that our child processes have open, named or not."""
    while not done.wait(seconds):
        for child in psutil.Process().children():
            with suppress(OSError):
                for link in Path(f"/proc/{child.pid}/fd").iterdir():
                    if link.is_file() and link.stat().st_size > 2**26:
                        with link.open("rb") as file:
                            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    cases = [name.removeprefix("case_") for name in vars(Bench) if name.startswith("case_")]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--data", type=Path, default=HERE.parent / "examples/data/train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="or a folder with only a config")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=512, help="in each step of the overhead case")
    parser.add_argument("--rounds", type=int, default=6, help="the steps that count in each run that takes turns")
    parser.add_argument("--release", type=Path, help="a checkout of an earlier version, for the together case")
    parser.add_argument("--warm", action="store_true", help="leave the page cache alone")
    parser.add_argument("--folder", type=Path, help="for up to 35 GB of temporary files")
    arguments, overrides = parser.parse_known_args()
    for case in arguments.cases:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            print_table(getattr(Bench(arguments, overrides, Path(folder)), f"case_{case}")())


if __name__ == "__main__":
    main()
