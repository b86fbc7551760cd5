"""Lets OpenMP's threads spin as they wait, but only for as long as no other program wants their cores.

Spinning spares a wake-up for every operation. Beside a busy process, though, a thread spins on the very core that the
thread it waits for needs. GNU OpenMP reads its setting once, but its manual also promises a very short spin whenever it
has more threads than there are CPUs. So while the machine is crowded, a team of idle threads is kept.
"""

import ctypes
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from time import monotonic

SECONDS_BETWEEN_LOOKS = 0.25
QUIET_LOOKS = 8
# Of the time between two looks, summed over the threads.
_WAITING_SHARE = 0.2
_MOST_IDLE_THREADS = 64
_THREADS = Path("/proc/self/task")


@contextmanager
def spinning_only_when_alone(threads: int) -> Iterator[None]:
    if not _is_possible(threads):
        yield
        return
    watcher = _Watcher(team_size=len(os.sched_getaffinity(0)) - threads + 2)
    with _running(Thread(target=watcher.watch, name="crowding", daemon=True), watcher.done):
        yield


def _is_possible(threads: int) -> bool:
    is_left_to_us = threads > 1 and not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    if not (is_left_to_us and Path("/proc/self/schedstat").exists() and hasattr(ctypes.CDLL(None), "GOMP_parallel")):
        return False
    # The idle threads' stacks would count against these, and OpenMP ends the process if it cannot make a thread.
    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)}
    return limits == {resource.RLIM_INFINITY} and 0 <= len(os.sched_getaffinity(0)) - threads < _MOST_IDLE_THREADS


@contextmanager
def _running(thread: Thread, done: Event) -> Iterator[None]:
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class _Watcher:
    def __init__(self, team_size: int) -> None:
        self.team_size, self.done = team_size, Event()

    def watch(self) -> None:
        looks = self._looks()
        while any(looks):
            is_quiet, quiet_looks = Event(), 0
            with _running(Thread(target=self._keep_team, args=(is_quiet,), name="idle team", daemon=True), is_quiet):
                for is_crowded in looks:
                    quiet_looks = 0 if is_crowded else quiet_looks + 1
                    if quiet_looks == QUIET_LOOKS:
                        break

    def _looks(self) -> Iterator[bool]:
        """Tell at each look whether the process has had to wait for a core, until the run ends."""
        waited, now = seconds_waited(), monotonic()
        while not self.done.wait(SECONDS_BETWEEN_LOOKS):
            (before, then), (waited, now) = (waited, now), (seconds_waited(), monotonic())
            yield waited - before > _WAITING_SHARE * (now - then)

    def _keep_team(self, is_quiet: Event) -> None:
        """A team lasts as long as the thread that has started it. Any function that does nothing will start it."""
        library = ctypes.CDLL(None)
        library.GOMP_parallel(library.getpid, None, self.team_size, 0)
        is_quiet.wait()


def seconds_waited() -> float:
    """Return how long the process's threads have been ready to run, and had no core."""
    nanoseconds = 0
    for thread in _THREADS.iterdir():
        with suppress(OSError):  # It has just ended.
            nanoseconds += int((thread / "schedstat").read_text().split()[1])
    return nanoseconds / 1e9
