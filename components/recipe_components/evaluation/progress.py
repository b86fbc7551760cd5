"""Shows how many rows are done."""

import logging
import sys
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

log = logging.getLogger(__name__)

T = TypeVar("T")


def counted(items: Iterable[T], total: int, label: str, done: int = 0) -> Iterator[T]:
    last_line = monotonic()
    with Progress(console=Console(file=sys.stderr), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(label, total=total, completed=done)
        for count, item in enumerate(items, done + 1):
            bar.update(task, completed=count)
            if bar.disable and monotonic() - last_line > 10:
                log.info(f"{label}: {count:,} of {total:,} rows")
                last_line = monotonic()
            yield item
