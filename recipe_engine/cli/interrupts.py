"""Ends the command in one plain line on Ctrl-C, whenever it comes."""

import os
import signal
import sys
import threading
from contextlib import suppress
from types import FrameType, TracebackType
from typing import Any, NoReturn

from recipe_engine.job_variables import rank


class Interrupts:
    """Catches KeyboardInterrupt, and any error that a library has made of it.

    Args:
        is_whole_process: The process ends with the command, so that it may also end at once.

    Attributes:
        has_come: Whether Ctrl-C has been pressed.
    """

    def __init__(self, is_whole_process: bool) -> None:
        self.is_whole_process, self.process = is_whole_process, os.getpid()
        self.has_come = self.is_over = False

    def __enter__(self) -> "Interrupts":
        # A shell has a job in the background ignore the signal.
        is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if self.is_whole_process and is_default and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._interrupt)
            self.report_unraisable, sys.unraisablehook = sys.unraisablehook, self._unraisable
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self.is_over = True
        is_interrupted = isinstance(error, KeyboardInterrupt) or (self.has_come and isinstance(error, Exception))
        if is_interrupted and not rank():
            with suppress(OSError):
                print("Interrupted.", file=sys.stderr, flush=True)
        self.has_come = is_interrupted
        return is_interrupted

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self.process or (self.is_over and self.has_come):
            os._exit(130)  # A forked worker, or a second Ctrl-C: the line is another's to say, or has been said.
        self.has_come = True
        # Libraries catch what an import raises and go on half loaded, and torch's own code aborts.
        if self.is_over or _is_importing(frame):
            _leave()
        raise KeyboardInterrupt

    def _unraisable(self, unraisable: Any) -> None:
        """Python prints and forgets what a finalizer raises."""
        if isinstance(unraisable.exc_value, KeyboardInterrupt):
            _leave()
        if not self.has_come:  # After it, objects that were half made complain as they go.
            self.report_unraisable(unraisable)


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _leave() -> NoReturn:
    """Leave as a kill does, which every file of ours is safe from."""
    with suppress(OSError):
        os.write(2, b"" if rank() else b"Interrupted.\n")
    os._exit(130)
