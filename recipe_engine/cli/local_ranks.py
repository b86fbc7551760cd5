"""Starts the ranks of one machine through torchrun's agent, and ends as they do."""

import logging
import os
import signal
import sys
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any

import psutil

from recipe_engine.errors import TrainingError
from recipe_engine.streams import is_kept_off

_FORWARDED = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


class RanksEnded(Exception):
    """They have said why."""

    def __init__(self, status: int) -> None:
        self.status = status


def start_ranks(words: Sequence[str], count: int) -> None:
    import torch
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    with ExitStack() as stack:
        stack.callback(_set_environment, dict(os.environ))
        os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // count, 1)))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        # The agent would give the ranks only 30 seconds for their step and their save.
        for number in (number for number in _FORWARDED if not is_kept_off(number)):
            stack.callback(signal.signal, number, signal.signal(number, _forward))
        agent_log = logging.getLogger("torch.distributed.elastic")
        stack.callback(agent_log.setLevel, agent_log.level)
        agent_log.setLevel(logging.CRITICAL)
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=count,
            logs_specs=DefaultLogsSpecs(stack.enter_context(tempfile.TemporaryDirectory())),
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            signals_to_handle="SIGQUIT",
        )
        try:
            elastic_launch(config, sys.executable)("-m", "recipe_engine", *words)
        except SignalException as error:
            raise RanksEnded(128 + error.sigval) from error
        except ChildFailedError as error:
            raise _ending(error.failures) from error


def _forward(number: int, frame: FrameType | None) -> None:
    if not (children := psutil.Process().children()):  # They have yet to start, so there is nothing to save.
        raise KeyboardInterrupt if number == signal.SIGINT else RanksEnded(128 + number)
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.send_signal(number)


def _ending(failures: dict[int, Any]) -> Exception:
    """A negative code is a signal that killed the rank. The agent itself sends SIGTERM to those that are left."""
    codes = {rank: failure.exitcode for rank, failure in failures.items()}
    if killed := [rank for rank, code in codes.items() if code < 0 and -code not in _FORWARDED]:
        name = signal.Signals(-codes[killed[0]]).name
        hint = " The system sends that when memory runs out." if name == "SIGKILL" else ""
        return TrainingError(f"Rank {killed[0]} was killed by {name}.{hint} Checkpoints are untouched.")
    own = [code for code in codes.values() if code > 0]
    return RanksEnded(min(own, key=lambda code: (code != 2, code)) if own else 128 - max(codes.values()))


def _set_environment(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)
