"""What the check of each reply costs in preparing plain chat, and what a split conversation costs in training.

--data has rows with a question and an answer, which are also joined into conversations of four turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path
from time import process_time
from typing import Any

from measuring import HERE, RECIPE_RUN, measure, print_table, read_rows, write_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def conversations(rows: list[dict[str, Any]], turns: int, with_reasoning: bool = False) -> list[dict[str, Any]]:
    """With reasoning, an answer's last line is the reply and the lines before it are the reasoning."""
    messages = []
    for row in rows:
        reasoning, _, text = row["answer"].rpartition("\n") if with_reasoning else ("", "", row["answer"])
        reply = {"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {})
        messages += [{"role": "user", "content": row["question"]}, reply]
    return [{"messages": messages[start : start + 2 * turns]} for start in range(0, len(messages), 2 * turns)]


def prepare(path: Path) -> None:
    """Runs in a process of its own, with the source of one checkout."""
    from transformers import AutoTokenizer

    from recipe_components.data import ChatDataset

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    started = process_time()
    dataset = ChatDataset(path, tokenizer=tokenizer, cache_dir=path.parent, rebuild_cache=True, num_workers=1)
    print(process_time() - started, dataset.fingerprint)


def prepared_by(checkout: Path, path: Path) -> tuple[float, str]:
    variables = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'components'}"}
    output = subprocess.check_output([sys.executable, __file__, "--prepare", "--data", path], env=variables, text=True)
    seconds, fingerprint = output.split()
    return float(seconds), fingerprint


def compare_preparing(rows: list[dict[str, Any]], other: Path, rounds: int, folder: Path) -> None:
    short = [{key: text[:40] for key, text in row.items()} for row in rows]
    kinds = {"one turn": (rows, 1), "one short turn": (short, 1), "four turns": (rows, 4)}
    table = []
    for name, (own, turns) in kinds.items():
        path = write_rows(folder / "rows.jsonl", conversations(own * 3, turns))
        pairs = [[prepared_by(checkout, path) for checkout in (HERE.parent, other)] for _ in range(rounds)]
        ratios = sorted(ours[0] / theirs[0] for ours, theirs in pairs)
        time = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        table.append({"Rows": name, "Time / the other's": time, "Same tokens": str(pairs[0][0][1] == pairs[0][1][1])})
    print_table(table)


def compare_split(rows: list[dict[str, Any]], folder: Path) -> None:
    path = write_rows(folder / "rows.jsonl", conversations(rows[:48], 8, with_reasoning=True))
    template = resources.files("trl") / "chat_templates/qwen3.jinja"
    words = [HERE / "speed.yaml", f"model.pretrained_model_name_or_path={MODEL}", f"tokenizer.chat_template={template}"]
    words += [f"dataset.path={path}", "peft.rank=16", "step_scheduler={global_batch_size: 8, max_steps: 4}"]
    speeds = {}
    for size in (1, 4, 8):
        run = folder / f"run{size}"
        speeds[size] = measure(
            [*RECIPE_RUN, *words, f"step_scheduler.local_batch_size={size}", f"output_dir={run}"], run
        ).tps
    print_table(
        [{"local_batch_size": str(size), "Speed / first": f"{own / speeds[1]:.2f}"} for size, own in speeds.items()]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--against", type=Path, help="another checkout, with which to compare the preparing")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prepare", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.prepare:
        return prepare(arguments.data)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.against:
            compare_preparing(read_rows(arguments.data), arguments.against.resolve(), arguments.rounds, Path(folder))
        else:
            compare_split(read_rows(arguments.data), Path(folder))


if __name__ == "__main__":
    main()
