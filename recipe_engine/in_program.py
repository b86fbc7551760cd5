"""Lets a run share its process with a program, and with other runs, and leave both as it found them."""

import gc
import logging
import os
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from recipe_engine.bindings import from_components
from recipe_engine.cli.messages import messages_in_program
from recipe_engine.errors import RecipeError, Signalled, TrainingError
from recipe_engine.notebook import as_cell_output
from recipe_engine.rng import Generators

log = logging.getLogger(__name__)

# Searching for garbage takes a moment, which a small run is spared.
_BYTES_WORTH_FREEING = 2**27

# The random number generators, torch's settings and stdout belong to the whole process, so runs take turns.
_turn = [threading.RLock()]
os.register_at_fork(after_in_child=lambda: _turn.__setitem__(0, threading.RLock()))


@contextmanager
def in_program() -> Iterator[None]:
    """Go around all that a program calls to train or to use a model."""
    with _own_turn(), as_cell_output(), messages_in_program(), Generators().preserved(), _memory_freed():
        threads = torch.get_num_threads()
        try:
            with from_components("models.heap:heap_policy_kept")():
                yield
        finally:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)


@contextmanager
def _own_turn() -> Iterator[None]:
    if not (turn := _turn[0]).acquire(blocking=False):
        log.warning("Waiting for the run in another thread to end. To train side by side, give each run a process.")
        turn.acquire()
    try:
        yield
    finally:
        turn.release()


@contextmanager
def _memory_freed() -> Iterator[None]:
    """A model's parts refer to each other, so its memory would stay taken until Python next looks for garbage."""
    before = _bytes_in_use()
    try:
        yield
    except (RecipeError, TrainingError, Signalled, KeyboardInterrupt) as error:
        # A notebook keeps the last error, and its frames the model. Other errors keep theirs, for the debugger.
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise
    finally:
        if _bytes_in_use() - before > _BYTES_WORTH_FREEING:
            gc.collect()
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()


def _bytes_in_use() -> int:
    on_device = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
    on_mps = torch.mps.current_allocated_memory() if torch.backends.mps.is_available() else 0
    return psutil.Process().memory_info().rss + on_device + on_mps
