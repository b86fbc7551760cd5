"""Measures batched generation: against transformers' `generate`, and under swap against a batch of one.

Only the tokens of replies count, up to and with their stop token. Decoding is greedy, and the replies are compared.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from measuring import dropping_cached_pages, print_table, read_rows

from recipe_components.generation.saved_model import SavedModel
from recipe_components.lm.generation import GenerationSettings, Task, completions
from recipe_engine import Mesh
from recipe_engine.mesh import choose_mesh

Texts = list[list[int]]


class Timed(NamedTuple):
    replies: Texts
    seconds: float

    @property
    def tokens(self) -> int:
        return sum(map(len, self.replies))

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds

    def columns(self, reference: "Timed") -> dict[str, str]:
        pairs = list(zip(self.replies, reference.replies, strict=False))
        return {
            "Questions": str(len(self.replies)),
            "Reply tokens": f"{self.tokens:,}",
            "Tokens/s": f"{self.speed:.4g}",
            "Ratio": f"{self.speed / reference.speed:.2f}",
            "Equal replies": f"{sum(ours == theirs for ours, theirs in pairs)} of {len(pairs)}",
        }


def timed(name: str, generate: Callable[[], Texts], args: argparse.Namespace) -> Timed:
    clock = time.process_time if args.cpu_time else time.perf_counter
    started = clock()
    result = Timed(generate(), clock() - started)
    print(f"{name}: {result.tokens:,} tokens in {result.seconds:.1f} s", file=sys.stderr, flush=True)
    return result


def by_us(model: Any, mesh: Mesh, prompts: Texts, settings: GenerationSettings) -> Texts:
    """In the file's order, as `recipe-run generate --data` takes them."""
    found = dict(completions(model, mesh, map(Task, prompts), settings))
    return [found[number].tokens for number in range(len(prompts))]


def by_stock(model: Any, mesh: Mesh, prompts: Texts, settings: GenerationSettings) -> Texts:
    """Sorted by length, which spares it most of its padding."""
    order, stops = sorted(range(len(prompts)), key=lambda number: len(prompts[number])), list(settings.stop_tokens)
    found = {}
    for start in range(0, len(order), settings.batch_size):
        numbers = order[start : start + settings.batch_size]
        rows, width = [prompts[number] for number in numbers], len(prompts[numbers[-1]])
        tokens = torch.tensor([stops[:1] * (width - len(row)) + row for row in rows], device=mesh.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=mesh.device)
        options = {"max_new_tokens": settings.max_new_tokens, "eos_token_id": stops, "pad_token_id": stops[0]}
        new = model.generate(tokens, attention_mask=mask, do_sample=False, **options)[:, width:].tolist()
        for number, reply in zip(numbers, new, strict=True):
            found[number] = reply[: next((place for place, token in enumerate(reply, 1) if token in stops), None)]
    return [found[number] for number in range(len(prompts))]


def prompts_for(saved: SavedModel, questions: Sequence[str]) -> Texts:
    chats = [[{"role": "user", "content": question}] for question in questions]
    return saved.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]


def against_stock(questions: Sequence[str], mesh: Mesh, args: argparse.Namespace) -> None:
    with ExitStack() as stack:
        saved = SavedModel(args.model, mesh, {})
        model, prompts = saved.load(sys.maxsize, stack), prompts_for(saved, questions)
        settings = partial(GenerationSettings, args.max_new_tokens, stop_tokens=saved.stop_tokens)
        by_stock(model, mesh, prompts[:2], GenerationSettings(2, stop_tokens=saved.stop_tokens))  # To warm up.
        runs = {}
        for size in args.batch_sizes:
            for name, way in (("transformers", by_stock), ("recipe-run", by_us)):
                work = partial(way, model, mesh, prompts, settings(batch_size=size))
                runs[name, size] = timed(f"{name}, {size}", work, args)
    best = max((run for (name, _), run in runs.items() if name == "transformers"), key=lambda run: run.speed)
    rows = sorted(runs.items(), key=lambda item: item[0][0] != "transformers")
    print_table([{args.model: name, "Batch": str(size)} | run.columns(best) for (name, size), run in rows])


def under_swap(questions: Sequence[str], mesh: Mesh, args: argparse.Namespace) -> None:
    with ExitStack() as stack:
        saved = SavedModel(args.swapped_model, mesh, {})
        model, prompts = saved.load(0, stack), prompts_for(saved, questions)
        settings = partial(GenerationSettings, args.max_new_tokens, stop_tokens=saved.stop_tokens)
        by_us(model, mesh, [prompt[:2] for prompt in prompts[:2]], GenerationSettings(1))  # Its one trial, for both.
        if not args.warm:
            stack.enter_context(dropping_cached_pages(0.5))
        runs = {
            size: timed(f"swapped, {size}", partial(by_us, model, mesh, own, settings(batch_size=size)), args)
            for size, own in ((1, prompts[: args.questions_alone]), (32, prompts))
        }
    print_table([{f"{args.swapped_model}, swapped: batch": str(at)} | run.columns(runs[1]) for at, run in runs.items()])


def main() -> None:
    cases = {"stock": against_stock, "swap": under_swap}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, nargs="+", required=True, help="JSONL files with a question in each row")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--swapped-model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--questions", type=int, default=64)
    parser.add_argument("--questions-alone", type=int, default=3, help="how many the swapped model takes one by one")
    parser.add_argument("--max-new-tokens", type=int, default=GenerationSettings.max_new_tokens)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32, 64])
    parser.add_argument("--warm", action="store_true", help="leave the swapped model's files in the system's cache")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a machine that others use")
    args = parser.parse_args()
    questions = [row["question"] for path in args.data for row in read_rows(path)][: args.questions]
    if len(questions) < args.questions:
        parser.error(f"--data has only {len(questions)} rows. Name a further file, or lower --questions.")
    for case in args.cases:
        cases[case](questions, choose_mesh(args.device, "auto"), args)


if __name__ == "__main__":
    main()
