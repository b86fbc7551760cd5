"""Encodes rows in several processes, in order, with only a few chunks in memory."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor

import torch

from recipe_components.data.encoding import RowEncoder
from recipe_components.data.examples import Row
from recipe_components.data.tally import Tally
from recipe_components.data.token_store import Chunk, to_chunk

CHUNK_ROWS = 256
# Starting processes costs more than a small data set does.
CHUNKS_BEFORE_WORKERS = 8

_encoder: RowEncoder


def encode_all(rows: Iterable[Row], encoder: RowEncoder, workers: int | None) -> Iterator[tuple[Chunk, Tally]]:
    source = iter(rows)
    groups = iter(lambda: list(itertools.islice(source, CHUNK_ROWS)), [])
    workers = workers or min(_usable_cores(), 16)
    for group in itertools.islice(groups, CHUNKS_BEFORE_WORKERS if workers > 1 else None):
        yield _encode(encoder, group)
    waiting: deque[Future[tuple[Chunk, Tally]]] = deque()
    with ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(encoder,)) as pool:
        for group in groups:
            waiting.append(pool.submit(_encode_in_worker, group))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _encode(encoder: RowEncoder, rows: list[Row]) -> tuple[Chunk, Tally]:
    encoded, tally = encoder.encode(rows)
    return to_chunk(encoded), tally


def _encode_in_worker(rows: list[Row]) -> tuple[Chunk, Tally]:
    return _encode(_encoder, rows)


def _start_worker(encoder: RowEncoder) -> None:
    global _encoder
    _encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)  # A processor may use torch, whose threads do not survive a fork.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """End the worker if its parent is killed, or it would wait for ever and hold the locks that it inherited."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
