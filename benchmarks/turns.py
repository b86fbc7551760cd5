"""Has several runs take their steps in turn, so that a slow minute of the machine falls on all of them alike."""

import os
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from time import perf_counter

import torch

from recipe_engine import BaseRecipe, Callback


class TakeTurns(Callback):
    """Waits for a byte on its own named pipe before each step, and then puts one on the next run's."""

    def __init__(self, own: Path, next_run: Path) -> None:
        self.own, self.next_run = os.open(own, os.O_RDWR), os.open(next_run, os.O_RDWR)

    def before_step(self, run: BaseRecipe) -> None:
        os.read(self.own, 1)
        self.started, self.blocks_read = perf_counter(), getrusage(RUSAGE_SELF).ru_inblock

    def after_step(self, run: BaseRecipe) -> None:
        if run.mesh.device.type == "cuda":
            torch.cuda.synchronize()
        from_disk = 512 * (getrusage(RUSAGE_SELF).ru_inblock - self.blocks_read)
        run.metrics.record({"turn/seconds": perf_counter() - self.started, "turn/disk_bytes": from_disk})
        os.write(self.next_run, b".")
