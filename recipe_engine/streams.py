"""Lets a run outlive its terminal, or the reader of its output, for as long as it needs to save."""

import errno
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

_closed_pipes: list[TextIO] = []


def is_pipe_closed() -> bool:
    """Tell whether the program that read this run's stdout or stderr has ended."""
    return bool(_closed_pipes)


def is_kept_off(number: int) -> bool:
    """Tell whether it is SIGHUP, and `nohup` has asked that the run go on without its terminal."""
    return number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN


class _Forgiving:
    """A stream that drops what cannot be written."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, method: Callable[..., object], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                _closed_pipes.append(self._stream)
            if error.errno in (errno.EPIPE, errno.EIO):  # A full disk may have room again.
                silence(self._stream)


def silence(stream: TextIO) -> None:
    """Send a stream nowhere from now on. Otherwise what is in its buffer would fail again as Python exits."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def forgiving_streams() -> Iterator[None]:
    """While it lasts, no `print` fails, whichever component makes it."""
    before: tuple[Any, Any] = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = (stream and _Forgiving(stream) for stream in before)
    try:
        yield
    finally:
        with suppress(AttributeError):  # A program that was started with no stdout has None.
            sys.stdout.flush()
        sys.stdout, sys.stderr = before
        _closed_pipes.clear()
