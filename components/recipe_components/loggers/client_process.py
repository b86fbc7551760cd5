"""A tracker's client, in a process of its own.

There its library may draw from the global generators, take over stdout, read the command line and hang.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any


class CallFailed(Exception):
    pass


class ClientProcess:
    """Starts at the first call, and again if it has died.

    Args:
        target: The client's class, as `module:Name`.
        warn: Gets the client's warnings.
    """

    def __init__(
        self, target: str, options: Mapping[str, Any], environment: Mapping[str, str], warn: Callable[[str], None]
    ) -> None:
        self.target, self.options, self.environment, self.warn = target, options, environment, warn
        self.process: subprocess.Popen[bytes] | None = None
        self.is_ended = False

    def call(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        try:
            if not self.is_ended and (self.process is None or self.process.poll() is not None):
                self._start()
            self.connection.send((method, arguments))
            if not self.connection.poll(seconds):
                self._kill()
                raise CallFailed(f"there was no answer in {seconds:.0f} seconds")
            result, failure, warnings = self.connection.recv()
        except (EOFError, OSError) as error:
            raise CallFailed(f"its process has ended ({error!r})") from error
        for warning in warnings:
            self.warn(warning)
        if failure:
            raise CallFailed(failure.rstrip("."))
        return result

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self.connection = Connection(ours.detach())
        with theirs:
            # With -P, a file in the working directory cannot shadow a library. Options go by the connection,
            # because anyone can read a command line.
            self.process = subprocess.Popen(
                [sys.executable, "-Pm", "recipe_components.tracking.worker", str(theirs.fileno()), str(os.getpid())],
                env={**os.environ, **self.environment},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Out of reach of Ctrl-C, and of torchrun's signals to a rank's group.
            )
        self.connection.send((self.target, self.options))

    def end(self) -> None:
        self.is_ended = True
        self._kill()

    def _kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
