"""Gives each free device the next run, until all have ended or a signal comes."""

import logging
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, sleep
from types import FrameType

from recipe_components.sweeping.checking import Run, recipe_hash
from recipe_components.sweeping.devices import Worker
from recipe_components.sweeping.naming import log_name
from recipe_components.sweeping.process import Process
from recipe_components.sweeping.record import Status
from recipe_components.sweeping.resuming import clear_for_new_start, final_status, status_in, stored_run
from recipe_engine import RecipeError
from recipe_engine.config.secrets import without_secrets
from recipe_engine.run_records import read_summary
from recipe_engine.streams import is_kept_off, is_pipe_closed

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_SECONDS_BETWEEN_LOOKS = 0.05
_SECONDS_BETWEEN_PROGRESS = 30


@dataclass
class _Active:
    run: Run
    worker: Worker
    process: Process
    summary_written: int | None
    shown_at: float


class Runner:
    """Trains the runs that are not done.

    Args:
        save: Writes the record, after a line has changed.
        warnings: Those that have been shown. A run's own are added, and each is shown once.

    Attributes:
        stop_signal: The signal that the sweep has stopped on.
        broken_off: The runs that have failed, or that a signal to their own process has stopped.
    """

    def __init__(self, folder: Path, runs: Sequence[Run], save: Callable[[], None], warnings: set[str]) -> None:
        self.folder, self.save, self.warnings = folder, save, warnings
        self.numbers = {run.line.folder: f"{number}/{len(runs)}" for number, run in enumerate(runs, 1)}
        self.waiting = deque(run for run in runs if not run.line.is_done)
        self.active: list[_Active] = []
        self.stop_signal: int | None = None
        self.is_in_a_hurry = False
        self.broken_off: list[Run] = []

    def run(self, workers: Sequence[Worker]) -> None:
        free = deque(workers)
        with self._taking_signals():
            try:
                while self.active or (self.waiting and not self.stop_signal):
                    while free and self.waiting and not self.stop_signal:
                        if self._start(self.waiting.popleft(), free[0]):
                            free.popleft()
                    sleep(_SECONDS_BETWEEN_LOOKS)
                    free.extend(self._watch())
            finally:  # The sweep's own error, such as a full disk, must leave no run behind.
                for active in self.active:
                    active.process.ask_to_stop()
                while any(active.process.child.poll() is None for active in self.active):
                    for active in self.active:
                        active.process.kill() if self.is_in_a_hurry else active.process.read_lines()
                    sleep(_SECONDS_BETWEEN_LOOKS)

    @contextmanager
    def _taking_signals(self) -> Iterator[None]:
        with ExitStack() as undo:
            for number in _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
                if not is_kept_off(number):
                    undo.callback(signal.signal, number, signal.signal(number, self._note) or signal.SIG_DFL)
            yield

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.is_in_a_hurry |= bool(self.stop_signal) and number == signal.SIGINT
        self.stop_signal = self.stop_signal or number

    def _start(self, run: Run, worker: Worker) -> bool:
        path = self.folder / run.line.folder
        try:
            run.check(self.folder)
            if recipe_hash(run.recipe) != run.line.recipe_hash:
                raise RecipeError(f"{run.source} was changed after the sweep had checked it. Start the sweep again.")
            run.check(path)
            clear_for_new_start(run, path)
        except RecipeError as error:
            self._end(run, "failed", error.problems[0], is_broken_off=True)
            return False
        written = _summary_written(path)
        log_path = self.folder / log_name(run.line.folder)
        process = Process(run.words(path), worker.environment, log_path, run.recipe.secrets)
        self.active.append(_Active(run, worker, process, written, monotonic()))
        run.line.status, run.line.reason = "running", None
        self.save()
        self._say(run, f"started on {worker.name}" if worker.name else "started")
        return True

    def _watch(self) -> Iterator[Worker]:
        """Pass on signals and output, and yield the workers whose runs have ended."""
        if is_pipe_closed():
            self.stop_signal = self.stop_signal or signal.SIGPIPE
        if self.stop_signal and not all(active.process.is_asked_to_stop for active in self.active):
            name = signal.Signals(self.stop_signal).name
            log.info(f"{name}: each run saves and stops after its step. Ctrl-C leaves at once, unsaved.")
            for active in self.active:
                active.process.ask_to_stop()
        for active in list(self.active):
            if self.is_in_a_hurry:
                active.process.kill()
            code = active.process.child.poll()
            self._relay(active)
            if code is not None:
                self.active.remove(active)
                active.process.close()
                self._judge(active, code)
                yield active.worker

    def _relay(self, active: _Active) -> None:
        lines = active.process.read_lines()
        for warning in (line.removeprefix("warning: ") for line in lines if line.startswith("warning: ")):
            if warning not in self.warnings:
                self.warnings.add(warning)
                log.warning(f"{active.run.line.folder}: {warning}")
        if lines and monotonic() - active.shown_at > _SECONDS_BETWEEN_PROGRESS:
            active.shown_at = monotonic()
            self._say(active.run, lines[-1])

    def _judge(self, active: _Active, code: int) -> None:
        """Tell how a run has ended, from its exit status and its summary, which may be left from an earlier start."""
        run, path = active.run, self.folder / active.run.line.folder
        summary = read_summary(path) or {}
        run.line.metrics = summary.get("metrics", {})
        reason = summary.get("reason") if _summary_written(path) != active.summary_written else None
        number = -code if code < 0 else code - 128
        if code == 0:
            self._end(run, status_in(summary), summary.get("reason"))
        elif number in _STOP_SIGNALS or (self.is_in_a_hurry and number == signal.SIGKILL):
            # The signal may have come in the last step.
            if reason and (status := final_status(stored_run(run, path))):
                return self._end(run, status, reason)
            name = signal.Signals(self.stop_signal or number).name
            self._end(run, "stopped", f"{name} was received", is_broken_off=True)
        elif code < 0:
            name = next((own.name for own in signal.Signals if own == number), f"signal {number}")
            hint = ", which the system sends when memory runs out" if number == signal.SIGKILL else ""
            self._end(run, "failed", f"it was killed by {name}{hint}", is_broken_off=True)
        else:
            reason = reason if summary.get("status") == "failed" else None
            self._end(run, "failed", reason or active.process.last_words or f"exit status {code}", is_broken_off=True)

    def _end(self, run: Run, status: Status, reason: str | None, is_broken_off: bool = False) -> None:
        run.line.status, run.line.reason = status, reason and without_secrets(reason, run.recipe.secrets)
        if is_broken_off:
            self.broken_off.append(run)
        self.save()
        self._say(run, f"{status.replace('_', ' ')}: {run.line.reason}")

    def _say(self, run: Run, text: str) -> None:
        log.info(f"[{self.numbers[run.line.folder]}] {run.line.folder}: {text}")


def _summary_written(folder: Path) -> int | None:
    with suppress(OSError):
        return (folder / "summary.json").stat().st_mtime_ns
    return None
