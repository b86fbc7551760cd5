"""What differs in a Jupyter kernel: stderr is shown in red, and every error with its whole traceback."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial

from recipe_engine.config.urls import without_url_secrets
from recipe_engine.errors import MORE_DETAIL, RecipeError, Signalled, TrainingError, printable


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


@contextmanager
def as_cell_output() -> Iterator[None]:
    """In a notebook, show messages as ordinary output, and a refusal or an interrupt in its own words."""
    if not in_notebook():
        yield
        return
    try:
        with redirect_stderr(sys.stdout):
            yield
    except (RecipeError, TrainingError) as error:
        if MORE_DETAIL not in str(error):  # Otherwise the traceback is what the user needs next.
            _without_traceback(error)
        raise
    except Signalled as stop:
        if stop.status != 128 + signal.SIGINT:
            raise
        # SystemExit would have IPython explain how to quit. This still keeps the cells below from being run.
        raise _without_traceback(KeyboardInterrupt("the run has stopped after a whole step.")) from None


def _without_traceback(error: BaseException) -> BaseException:
    text = printable(without_url_secrets(f"{type(error).__name__}: {error}"))
    vars(error)["_render_traceback_"] = partial(list, text.splitlines())  # IPython shows what this returns.
    return error
