"""Writes train.jsonl and validation.jsonl beside this file. No set of numbers is in both."""

import json
import random
from pathlib import Path

SIZES = {"validation": 200, "train": 800}


def rows() -> dict[str, list[dict[str, str | int]]]:
    draws, found = random.Random(0), {}
    while len(found) < sum(SIZES.values()):
        numbers = draws.sample(range(10, 100), 4)
        question = f"Which is the largest of these numbers: {', '.join(map(str, numbers))}?"
        found[frozenset(numbers)] = {"question": question, "answer": max(numbers)}
    left = iter(found.values())
    return {name: [next(left) for _ in range(size)] for name, size in SIZES.items()}


if __name__ == "__main__":
    for name, own in rows().items():
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
