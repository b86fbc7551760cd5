"""Trains mixes of features, drawn so that every pair of values meets, and compares each with its plain twin.

A mix is refused by `check`, or it trains. Without its swap, recomputation and resume it must then give the same
weights, bit for bit. Without its packing and ranks too, each weight must change as it did, within a tolerance.
"""

import argparse
import json
import logging
import math
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from mix_features import FEATURES, STEPS, depends_on_the_model, name_of, overrides_of, write_inputs
from pairwise import Draw, Mix
from safetensors.torch import load_file

import recipe_engine
from recipe_engine import RecipeError

_EXACT = {"swap": "none", "recomputation": "none", "resume": "none"}
_PLAIN = _EXACT | {"packing": "padded", "ranks": "one"}
# Another order of summation tips the coarsest rounding in a mix, whose spacing is 2**-10 in fp16, 2**-7 in bf16, about
# 2**-5 in an 8-bit state and 2**-3 in float8. A few of those are allowed, and in fp32 what long sums make of 2**-23.
_TOLERANCES = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.04, "8bit": 0.05, "fp8": 0.3}
# Muon scales a gradient's weakest directions up, and their rounding with them.
_UNDER_MUON, _MOST = 5, 0.4


class Verdict(NamedTuple):
    """What is wrong with a mix, if anything, and how far it lies from its plain twin."""

    fault: str | None
    gap: float = math.nan


class Bench:
    """A folder with a tiny model, its data, and a run for each mix. No mix is trained twice."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.recipe = folder, folder / "plain.yaml"
        self.is_refused: dict[str, bool] = {}
        if not self.recipe.exists():
            write_inputs(folder, self.recipe)

    def draw(self, seed: int) -> Draw:
        return Draw({feature: list(values) for feature, values in FEATURES.items()}, self.is_allowed, seed)

    def is_allowed(self, mix: Mix) -> bool:
        if (name := name_of(mix)) not in self.is_refused:
            try:
                recipe_engine.load_recipe(self.recipe, overrides_of(mix))  # This is what `check` does.
                self.is_refused[name] = False
            except RecipeError:
                self.is_refused[name] = True
        return not (self.is_refused[name] or depends_on_the_model(mix))

    def train(self, mix: Mix) -> None:
        run = self.folder / name_of(mix)
        overrides = overrides_of(mix) | {"output_dir": run}
        try:
            if mix["resume"] == "stopped":
                stopped = recipe_engine.run(self.recipe, overrides | {"step_scheduler.max_steps_this_run": STEPS - 1})
                assert stopped.summary["status"] == "stopped"
            assert recipe_engine.run(self.recipe, overrides).summary["status"] == "finished"
        except Exception:
            run.with_suffix(".error").write_text(traceback.format_exc())
            raise

    def train_on_two_ranks(self, mixes: Iterable[Mix]) -> None:
        """Train the mixes that have two ranks, and their twins, in one launch, and in another after each that fails."""
        runs = [own for mix in mixes if mix["ranks"] != "one" for own in (mix, mix | _EXACT, _compared(mix))]
        waiting = {name_of(mix): mix for mix in runs}
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
        loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        while waiting := {name: mix for name, mix in waiting.items() if not (self.folder / f"{name}.tried").exists()}:
            command = [*launcher, *loopback, __file__, f"--folder={self.folder}", f"--as-rank={json.dumps(waiting)}"]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            assert (self.folder / f"{next(iter(waiting))}.tried").exists(), done.stderr

    def result(self, mix: Mix) -> dict[str, torch.Tensor]:
        """Return the weights in the `model/` of a mix's run. If it has one rank, it is trained here when needed."""
        run = self.folder / name_of(mix)
        if (note := run.with_suffix(".error")).exists():
            raise RuntimeError(note.read_text())
        if mix["ranks"] == "one" and not run.exists():
            self.train(mix)
        (file,) = run.glob("model/*.safetensors")
        return {name: own.double() for name, own in load_file(file).items()}

    def judge(self, mix: Mix) -> Verdict:
        try:
            found, exact, gap = self.result(mix), self.result(mix | _EXACT), self.gap(_compared(mix))
            other = [name for name in found | exact if not torch.equal(found[name], exact[name])]
        except Exception as error:
            return Verdict(f"passes `check`, and then fails: {traceback.format_exception_only(error)[-1].strip()}")
        if other:
            return Verdict(f"has another {other[0]} than without swap, recomputation and resume", gap)
        return Verdict(None if gap <= tolerance_of(mix) else "lies too far from its plain twin", gap)

    def gap(self, mix: Mix) -> float:
        """Return the largest distance of a tensor from the plain twin's, as a share of how far that one has moved."""
        plain = {key: value for key, value in mix.items() if key != "fault"} | _PLAIN
        found, twin = self.result(mix), self.result(plain)
        start = self.result(plain | {"optimizer": "adamw", "steps": "one_step", "update": "no_update"})
        assert found.keys() == twin.keys(), "it has other tensors than its plain twin"
        moved = {name: (twin[name] - start[name]).norm() for name in twin}
        assert any(moved.values()), "its plain twin learns nothing"
        # A weight that is kept in bf16 may land on the next value, which can be further than it has moved.
        is_narrow = (mix["optimizer"], mix["precision"]) == ("kahan", "bf16") and mix["adapter"] in ("none", "frozen")
        spacing = torch.finfo(torch.bfloat16).eps if is_narrow else 0
        apart = {name: ((found[name] - own).abs() - spacing * own.abs()).relu().norm() for name, own in twin.items()}
        return float(torch.stack([apart[name] / (moved[name] + 1e-30) for name in twin]).max())

    def planted_gap(self, mix: Mix) -> float:
        """Return the gap of a plain twin that has lost one of its examples."""
        return self.gap(_compared(mix) | _PLAIN | {"fault": "lost_example"})


def _compared(mix: Mix) -> Mix:
    """Under QAT, the least difference in one step can tip a 4-bit code in the next, so only the first is compared."""
    return mix | _EXACT | ({"steps": "one_step"} if mix["quantization"] == "qat" else {})


def rounding_of(mix: Mix) -> str:
    return max((value for value in mix.values() if value in _TOLERANCES), key=_TOLERANCES.__getitem__)


def tolerance_of(mix: Mix) -> float:
    return min(_TOLERANCES[rounding_of(mix)] * (_UNDER_MUON if mix["optimizer"] == "muon" else 1), _MOST)


def _report(bench: Bench, seed: int) -> bool:
    mixes = list(drawn := bench.draw(seed))
    bench.train_on_two_ranks(mixes)
    faults, gaps = 0, defaultdict(list)
    for mix in mixes:
        (fault, gap), tolerance = bench.judge(mix), tolerance_of(mix)
        if not fault:
            planted = bench.planted_gap(mix)
            fault = None if planted > tolerance else "would pass with an example lost"
            gaps[tolerance, rounding_of(mix) + ", Muon" * (mix["optimizer"] == "muon")].append((gap, planted))
        faults += bool(fault)
        print(f"{name_of(mix)}: {fault or 'right'}. Its gap is {gap:.1e}.", flush=True)
    refused = sum(bench.is_refused.values())
    print(f"\n{len(mixes) - faults} of {len(mixes)} mixes are right, and `check` refused {refused} others.")
    print(f"Of {len(drawn.pairs)} pairs, these {len(drawn.never_allowed)} are always refused:")
    for pair in sorted(drawn.never_allowed):
        print(" ", " with ".join(f"{feature} {value}" for feature, value in pair))
    print("\n| Rounding | Mixes | Largest gap | Tolerance | Least gap with an example lost |\n|---|---|---|---|---|")
    for (tolerance, name), own in sorted(gaps.items()):
        print(f"| {name} | {len(own)} | {max(own)[0]:.2g} | {tolerance:g} | {min(lost for _, lost in own):.2g} |")
    return not faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="where to keep the runs. One that is there is not trained again")
    parser.add_argument("--as-rank", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench((arguments.folder or Path(scratch)).absolute())
        os.environ["XDG_CACHE_HOME"] = str(bench.folder / "cache")
        if arguments.as_rank is None:
            sys.exit(0 if _report(bench, arguments.seed) else 1)
        for name, mix in arguments.as_rank.items():
            (bench.folder / f"{name}.tried").touch()
            bench.train(mix)


if __name__ == "__main__":
    main()
