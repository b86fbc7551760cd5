"""Joins the job that torchrun started, and tells the rank that failed first from those that failed because of it."""

import atexit
import itertools
import json
import os
import uuid
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import torch
import torch.distributed as dist

from recipe_engine.errors import Failure, RecipeError, TrainingError, first_line, is_contact_lost
from recipe_engine.job_variables import local_rank, node, rank, rank_count
from recipe_engine.ranks import Ranks

_run_numbers = itertools.count()
# The one connection of this process, once it is made.
_stores: list[Any] = []


class Job:
    """One run's share of the job. Without torchrun, the job is this process."""

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        self.store, number = None, next(_run_numbers)
        self.note = _note_for_restarts(number)
        if rank_count() > 1:
            self.store = dist.PrefixStore(f"run_{number}", _connect(device, timeout))
        self.ranks = Ranks(rank(), rank_count(), timeout)

    def first_failure(self, error: BaseException) -> Failure:
        """Report this rank's error. Returns the one that was reported first, which may be it."""
        is_plain = isinstance(error, RecipeError | TrainingError)
        message = vars(error).get("message_for_user")
        text = str(error) if is_plain else message or f"{type(error).__name__}: {first_line(error)}"
        if is_contact_lost(error):
            minutes = self.ranks.timeout.total_seconds() / 60
            text = f"Another rank has died, or has been silent for distributed.timeout_minutes ({minutes:g}): {text}"
        own = Failure(rank(), node(), text, status=2 if message or isinstance(error, RecipeError) else 1)
        if not is_plain:  # Closing the groups would wait for ranks that are stuck in an exchange with this one.
            atexit.unregister(_disconnect)
        if self.store:
            with suppress(RuntimeError):  # It may have gone with the first node.
                return Failure(*json.loads(self.store.compare_set("failure", "", json.dumps(own))))
        return own

    def earlier_folder(self) -> Path | None:
        """Return this run's folder from before torchrun restarted it. Any node may be the one that remembers."""
        note = self.note
        found = self.ranks.gather(note.read_text(encoding="utf-8") if note and note.exists() else None)
        return next((Path(text) for text in found if text), None)

    def remember_folder(self, path: Path) -> None:
        if self.note and local_rank() == 0:
            self.note.write_text(str(path), encoding="utf-8")


def _note_for_restarts(run_number: int) -> Path | None:
    """Return a file in the folder that torchrun keeps for all attempts: <folder>/attempt_0/<rank>/error.json."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    return Path(error_file).parents[2] / f"output_dir_{run_number}.txt" if error_file else None


def _connect(device: torch.device, timeout: timedelta) -> Any:
    if not _stores:
        try:
            store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
        except ValueError as error:
            problem = f"WORLD_SIZE asks for several ranks, but they cannot meet: {first_line(error)}."
            raise RecipeError(f"{problem} Start them with torchrun or --nproc-per-node.") from error
        _stores.append(dist.PrefixStore(_fresh_prefix(store, timeout), store))
    if not dist.is_initialized():
        # gloo beside NCCL, for gradients that are offloaded to the host.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timeout, world_size=rank_count(), rank=rank(), store=_stores[0])
        atexit.register(_disconnect)
    return _stores[0]


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _fresh_prefix(store: Any, timeout: timedelta) -> str:
    """The store may outlive a restart, with the addresses of dead ranks in it, and nodes count restarts differently.

    So each rank asks under a new name of its own, and the first rank answers with a new prefix.
    """
    own = uuid.uuid4().hex
    if rank():
        store.set(f"asking/{rank()}", own)
        prefix = store.get(f"answer/{own}").decode()
        store.add(f"answered/{prefix}", 1)
        return str(prefix)
    deadline = monotonic() + timeout.total_seconds()
    while store.add(f"answered/{own}", 0) < rank_count() - 1:
        if monotonic() > deadline:
            raise TrainingError("Not every rank has joined within distributed.timeout_minutes. See the others' output.")
        for name in store.multi_get([f"asking/{other}" for other in range(1, rank_count())]):
            store.set(f"answer/{name.decode()}", own)
        sleep(0.02)
    return own
