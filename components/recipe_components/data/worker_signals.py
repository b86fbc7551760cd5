"""Keeps data workers alive through a signal to the whole job, so that the run can finish its step and save."""

import os
import signal
import sys
import threading


def leave_signals_to_parent(worker: int) -> None:
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # Elsewhere the sender of a signal is not told.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_end_when_parent_asks, args=(os.getppid(),), daemon=True).start()


def _end_when_parent_asks(parent: int) -> None:
    """SIGTERM cannot just be ignored: it is how the parent ends its workers."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
