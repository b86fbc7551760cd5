"""Our messages in full on stderr, and other libraries' warnings kept to a few lines."""

import logging
import os
import sys
import textwrap
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from time import sleep
from typing import NoReturn

from recipe_engine.bindings import from_components
from recipe_engine.config.urls import without_url_secrets
from recipe_engine.errors import Failure, RecipeError, TrainingError, printable
from recipe_engine.job_variables import local_rank, node, rank

_OURS = ("recipe_engine", "recipe_components")
_PRINTING_LIBRARIES = ("transformers", "huggingface_hub")
_MOST_FOREIGN_WARNINGS = 5


def for_terminal(text: str) -> str:
    """A job's output is kept in a log, and pasted into bug reports."""
    return printable(without_url_secrets(text))


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.foreign: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        # The ranks mostly have the same to say.
        if rank() and record.levelno < logging.ERROR and not hasattr(record, "is_about_one_rank"):
            return
        message, library = record.getMessage(), record.name.partition(".")[0]
        if library not in _OURS and from_components("conventions:is_noise")(library, message):
            return
        if library in ("py", "torch", "transformers", "huggingface_hub", "peft") and record.levelno < logging.ERROR:
            if message in self.foreign or len(self.foreign) > _MOST_FOREIGN_WARNINGS:
                return
            self.foreign.add(message)
            is_one_too_many = len(self.foreign) > _MOST_FOREIGN_WARNINGS
            message = (
                "more warnings from libraries are not shown." if is_one_too_many else textwrap.shorten(message, 300)
            )
        message = for_terminal(f"rank {rank()}: {message}" if rank() else message)
        # Looked up each time, because a progress bar takes stderr over while it is shown.
        print(f"warning: {message}" if record.levelno >= logging.WARNING else message, file=sys.stderr, flush=True)


@contextmanager
def messages_on_stderr() -> Iterator[None]:
    handler = _Handler()
    logging.root.addHandler(handler)
    for name in _OURS:
        logging.getLogger(name).setLevel(logging.INFO)
    # Wherever torchao is installed, transformers imports it, and torch then objects to how it registers two enums.
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logging.getLogger("py").warning(str(message))
            yield
    finally:
        logging.root.removeHandler(handler)


@contextmanager
def messages_in_program() -> Iterator[None]:
    """Show messages as the command line does, unless the program has set up logging for itself. Undo that after."""
    if logging.root.handlers:
        yield
        return
    with ExitStack() as undo:
        for logger in map(logging.getLogger, (*_OURS, "torch.utils._pytree")):
            undo.callback(logger.setLevel, logger.level)
        chosen = {name: level for name in _OURS if (level := logging.getLogger(name).level)}
        undo.enter_context(messages_on_stderr())
        for name, level in chosen.items():
            logging.getLogger(name).setLevel(level)
        for library in _PRINTING_LIBRARIES:
            import_module(f"{library}.utils.logging")  # Now, or it would add its handler in the middle of the run.
            logger = logging.getLogger(library)
            undo.callback(vars(logger).update, handlers=list(logger.handlers), propagate=logger.propagate)
        adopt_library_loggers()
        yield


def leave_failed_job(error: Exception, failure: Failure, shows_traceback: bool) -> NoReturn:
    """Each node shows the job's first error once."""
    if failure.rank == rank() or (failure.node != node() and local_rank() == 0):
        is_a_surprise = not isinstance(error, RecipeError | TrainingError) and failure.text.startswith(
            type(error).__name__
        )
        if failure.rank == rank() and (is_a_surprise or shows_traceback):
            traceback.print_exception(error)
        print(
            for_terminal(failure.text if failure.status == 2 else f"Rank {failure.rank} failed: {failure.text}"),
            file=sys.stderr,
        )
    else:
        sleep(1)  # Once one rank has left, torchrun ends the one that has yet to speak.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(failure.status)  # Closing the process groups in the usual way would wait for ranks that are gone.


def adopt_library_loggers() -> None:
    """Send these libraries' messages through our handler, since they print by themselves once imported."""
    for name in _PRINTING_LIBRARIES:
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.propagate = True
