"""Kills runs with SIGKILL at random moments, reruns each to its end, and compares it with the unbroken run.

Half of the kills are aimed into a save. Any further arguments are a recipe and its overrides; by default, four small
recipes take turns. Each run is a process of its own, forked from one that has done the imports. Linux only.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from multiprocessing.process import BaseProcess
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from measuring import read_rows

OFTEN = ["step_scheduler={max_steps: 8, ckpt_every_steps: 1, val_every_steps: 3}", "checkpoint.keep_last=1"]
NOISY = ["model.config.attention_dropout=0.1", "dataset.max_rows=12", "validation_dataset.max_rows=4"]
RECIPES = [
    ["smoke/full", *OFTEN, *NOISY],
    ["smoke/lora_swap", *OFTEN, *NOISY, "checkpoint.background=true"],
    ["smoke/full_swap", *OFTEN, *NOISY, "checkpoint.keep_best=1"],
    ["smoke/full", *OFTEN, *NOISY, "checkpoint.background=true", "checkpoint.remote=${output_dir}_copy"],
]
TIMINGS = ("timestamp", "tps", "mem", "swap/")
PROCESSES = multiprocessing.get_context("forkserver")


def train(words: list[str], folder: Path) -> None:
    from recipe_engine.cli import main

    with folder.with_suffix(".log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.exit(main([*words, f"output_dir={folder}"]))


def start(words: list[str], folder: Path) -> BaseProcess:
    process = PROCESSES.Process(target=train, args=(words, folder))
    process.start()
    return process


def finish(words: list[str], folder: Path) -> dict[str, Any]:
    """All that must be the same as in the unbroken run."""
    process = start(words, folder)
    process.join()
    if process.exitcode:
        return {"failure": folder.with_suffix(".log").read_text()}
    newest = max(folder.glob("checkpoints/step_*"))
    files = [*folder.glob("model/*.safetensors"), *newest.glob("*.safetensors")]
    outcome: dict[str, Any] = {
        str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).digest() for path in files
    }
    for path in folder.glob("*.jsonl"):
        outcome[path.name] = [{key: row[key] for key in row if not key.startswith(TIMINGS)} for row in read_rows(path)]
    kept = sorted(path.name for path in folder.glob("checkpoints/*"))
    return outcome | {"summary": json.loads((folder / "summary.json").read_text()), "checkpoints": kept}


def kill_one(words: list[str], folder: Path, seconds: float, into_save: bool, chance: random.Random) -> str:
    """Where the kill fell."""
    while True:
        for earlier in folder.parent.glob(f"{folder.name}*"):
            shutil.rmtree(earlier) if earlier.is_dir() else earlier.unlink()
        process = start(words, folder)
        process.join(chance.uniform(0, seconds))
        while into_save and process.is_alive() and not any(folder.glob("checkpoints/.*.partial")):
            sleep(0.001)
        sleep(into_save * chance.uniform(0, 0.01))
        process.kill()
        process.join()
        if process.exitcode == -9:  # Otherwise it had ended by itself.
            break
    if any(folder.glob("checkpoints/.*")):
        return "while saving or pruning"
    if not (folder / "summary.json").exists():
        return "while starting"
    return "while writing the result" if any(folder.glob("*model*")) else "while training"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments, own_recipe = parser.parse_known_args()
    PROCESSES.set_forkserver_preload(["recipe_engine.launch", "peft", "transformers.models.llama.modeling_llama"])
    recipes, chance = [own_recipe] if own_recipe else RECIPES, random.Random(arguments.seed)
    places: Counter[str] = Counter()
    identical = 0
    with tempfile.TemporaryDirectory() as name:
        root, unbroken = Path(name), []
        warm_up = PROCESSES.Process()
        warm_up.start()
        warm_up.join()
        for index, words in enumerate(recipes):
            started = monotonic()
            unbroken.append((words, finish(words, root / f"unbroken{index}"), monotonic() - started))
            if failure := unbroken[-1][1].get("failure"):
                sys.exit(failure)
        for kill in range(arguments.kills):
            words, expected, seconds = unbroken[kill % len(recipes)]
            place = kill_one(words, root / "killed", seconds, (kill + kill // len(RECIPES)) % 2 == 0, chance)
            places[place] += 1
            outcome = finish(words, root / "killed")
            if differing := [key for key in expected | outcome if outcome.get(key) != expected.get(key)]:
                print(f"Kill {kill + 1}, {place}, of {words}: {outcome.get('failure') or differing} differ")
            identical += not differing
    print(f"{identical} of {arguments.kills} ended bit-identical. Killed: {dict(places)}")
    sys.exit(identical != arguments.kills)


if __name__ == "__main__":
    main()
