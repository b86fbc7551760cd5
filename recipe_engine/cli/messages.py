"""Our messages in full on stderr, and other libraries' warnings kept to a few lines."""

import logging
import sys
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_OURS = ("recipe_engine", "recipe_components")
_MOST_FOREIGN_WARNINGS = 5


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.foreign: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message, library = record.getMessage(), record.name.partition(".")[0]
        if library in ("py", "torch", "transformers", "huggingface_hub", "peft") and record.levelno < logging.ERROR:
            if message in self.foreign or len(self.foreign) > _MOST_FOREIGN_WARNINGS:
                return
            self.foreign.add(message)
            is_one_too_many = len(self.foreign) > _MOST_FOREIGN_WARNINGS
            message = (
                "more warnings from libraries are not shown." if is_one_too_many else textwrap.shorten(message, 300)
            )
        # Looked up each time, because a progress bar takes stderr over while it is shown.
        print(f"warning: {message}" if record.levelno >= logging.WARNING else message, file=sys.stderr, flush=True)


@contextmanager
def messages_on_stderr() -> Iterator[None]:
    handler = _Handler()
    logging.root.addHandler(handler)
    for name in _OURS:
        logging.getLogger(name).setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logging.getLogger("py").warning(str(message))
            yield
    finally:
        logging.root.removeHandler(handler)


def adopt_library_loggers() -> None:
    """These print by themselves once imported; send them through our handler instead."""
    for name in ("transformers", "huggingface_hub"):
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.propagate = True
