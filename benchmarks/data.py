"""Time and peak memory of preparing data, by number of rows, and the time of a start from the cache.

The rows of --data are repeated to each size, each copy made distinct by a number.
"""

import argparse
import itertools
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter


def write_rows(source: Path, count: int, path: Path) -> None:
    rows = itertools.cycle(json.loads(line) for line in source.read_text(encoding="utf-8").splitlines())
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(itertools.islice(rows, count)):
            holder, key = (row["messages"][0], "content") if "messages" in row else (row, "question")
            original, holder[key] = holder[key], f"({number}) {holder[key]}"
            file.write(json.dumps(row) + "\n")
            holder[key] = original


def time_one_start(path: Path, model: str) -> None:
    """Runs in a process of its own, so that its peak is its own."""
    from transformers import AutoTokenizer

    from recipe_components.data import ChatDataset, PackedLoader
    from recipe_engine.protocols import Span

    tokenizer = AutoTokenizer.from_pretrained(model)
    started = perf_counter()
    dataset = ChatDataset(path, tokenizer=tokenizer, cache_dir=path.with_name("cache"))
    next(PackedLoader(dataset, seed=0, training=True).read([Span(1, 0, 8)]))
    seconds = perf_counter() - started
    unit = 2**20 if sys.platform == "darwin" else 2**10
    main, worker = (
        resource.getrusage(who).ru_maxrss / unit for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    print(json.dumps({"seconds": seconds, "main": main, "worker": worker, "tokens": int(dataset.lengths.sum())}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent.parent / "examples/data/train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 300_000, 1_000_000])
    parser.add_argument("--one-start", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one_start:
        time_one_start(arguments.data, arguments.model)
        return
    print("| Rows | Tokens | Preparing, s | Per row / first | Peak, MiB | Peak / first | A worker, MiB | Cached, s |")
    print("|---" * 8 + "|")
    first = None
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.jsonl")
            write_rows(arguments.data, count, path)
            command = [sys.executable, __file__, "--one-start", "--data", str(path), "--model", arguments.model]
            cold, cached = (json.loads(subprocess.check_output(command)) for _ in range(2))
        first = first or (cold["seconds"] / count, cold["main"])
        timing = f"{cold['seconds']:.1f} | {cold['seconds'] / count / first[0]:.2f}"
        memory = f"{cold['main']:.0f} | {cold['main'] / first[1]:.2f} | {cold['worker']:.0f}"
        print(f"| {count:,} | {cold['tokens']:,} | {timing} | {memory} | {cached['seconds']:.2f} |", flush=True)


if __name__ == "__main__":
    main()
