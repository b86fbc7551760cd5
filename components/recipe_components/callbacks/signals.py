"""Stopping well when the job is preempted, interrupted or hung up on."""

import os
import signal
import threading
from contextlib import ExitStack, suppress
from types import FrameType

from recipe_engine import BaseRecipe, Callback
from recipe_engine.streams import is_kept_off, is_pipe_closed


class StopOnSignal(Callback):
    """On SIGTERM, SIGUSR1 or Ctrl-C, or when its terminal or pipe is closed, finish the step, save and stop.

    A second Ctrl-C leaves at once. Under `nohup`, a closed terminal does not stop the run.
    """

    def __init__(self) -> None:
        self.undo = ExitStack()

    def on_start(self, run: BaseRecipe) -> None:
        self.run = run
        if threading.current_thread() is not threading.main_thread():  # Python gives signals to no other.
            return
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
            if not is_kept_off(number):
                self.undo.callback(signal.signal, number, signal.signal(number, self._note) or signal.SIG_DFL)

    def _note(self, number: int, frame: FrameType | None) -> None:
        """Only note the signal, since a stop asked for between two hooks could come after the choice not to save."""
        if self.run.stop_signal is None:
            self.run.stop_signal = number
            unit = "round" if self.run.mesh.round_length else "step"
            notice = f"\n{signal.Signals(number).name}: stopping after this {unit}. Ctrl-C leaves at once, unsaved.\n"
            with suppress(OSError):  # Not print, which this handler may have interrupted.
                os.write(2, notice.encode() * self.run.mesh.ranks.is_first)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    def after_step(self, run: BaseRecipe) -> None:
        # SIGPIPE itself will not do, since a tracker's or a storage's broken connection raises it too.
        if is_pipe_closed() and not run.stop_signal:
            run.stop_signal = signal.SIGPIPE
            run.step_scheduler.stop("the pipe that its output went to was closed")
        if run.stop_signal:
            run.step_scheduler.stop(f"{signal.Signals(run.stop_signal).name} was received")

    after_validation = before_save = after_step

    def on_close(self, run: BaseRecipe) -> None:
        self.undo.close()
