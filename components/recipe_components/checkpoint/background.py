"""Work that goes on beside training."""

import threading
from collections.abc import Callable


class Background:
    """One job at a time. The thread is a daemon, so that a second Ctrl-C need not wait for it."""

    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self.error: Exception | None = None

    @property
    def is_busy(self) -> bool:
        return self.thread is not None and self.thread.is_alive()

    @property
    def has_ended(self) -> bool:
        """A job has, and has not been waited for."""
        return self.thread is not None and not self.thread.is_alive()

    def start(self, job: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                job()
            except Exception as error:
                self.error = error

        self.wait()
        self.thread = threading.Thread(target=guarded, name="checkpoint", daemon=True)
        self.thread.start()

    def wait(self) -> None:
        """Wait for the job, and raise what it raised."""
        if self.thread:
            self.thread.join()
        error, self.thread, self.error = self.error, None, None
        if error:
            raise error
