"""Has several runs take their steps in turn, so that a slow minute of the machine falls on all of them alike."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from time import perf_counter

import torch

from recipe_engine import BaseRecipe, Callback


class TakeTurns(Callback):
    """Waits for a byte on its own named pipe before each step, and then puts one on the next run's.

    Args:
        is_busy: Have another process keep a core busy during its steps.
    """

    def __init__(self, own: Path, next_run: Path, is_busy: bool = False) -> None:
        self.own, self.next_run = os.open(own, os.O_RDWR), os.open(next_run, os.O_RDWR)
        self.is_busy, self.beside = is_busy, ExitStack()

    def begin(self) -> None:
        os.read(self.own, 1)
        if self.is_busy:
            busy = self.beside.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            self.beside.callback(busy.kill)
        self.started, self.blocks_read = perf_counter(), getrusage(RUSAGE_SELF).ru_inblock

    def end(self) -> dict[str, float]:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds, blocks = perf_counter() - self.started, getrusage(RUSAGE_SELF).ru_inblock - self.blocks_read
        self.beside.close()
        os.write(self.next_run, b".")
        return {"turn/seconds": seconds, "turn/disk_bytes": 512 * blocks}

    def before_step(self, run: BaseRecipe) -> None:
        self.begin()

    def after_step(self, run: BaseRecipe) -> None:
        run.metrics.record(self.end())

    def on_close(self, run: BaseRecipe) -> None:
        self.beside.close()
