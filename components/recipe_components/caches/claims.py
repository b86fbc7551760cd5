"""How a run keeps `recipe-run cache prune` from the entries that it reads or writes.

A run lists those in a file of its own, which it holds locked. The lock ends with the process, however that ends.
"""

import fcntl
import os
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

CLAIMS_PREFIX = ".in_use_"
# Claimed while rows are tokenized, since it is not yet known which of the cached images they will name.
ALL_IMAGES = "images"


class Claims:
    """The entries of one cache that are in use, for as long as this object lives or until it is closed."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.names: set[str] = set()
        self.file: FileIO | None = None

    def add(self, name: str) -> None:
        """Claim an entry before looking for it. If it is there afterwards, it stays."""
        if name in self.names:
            return
        self.names.add(name)
        with suppress(OSError):  # A cache that is read-only, or has no locks, can still be used.
            self.root.mkdir(parents=True, exist_ok=True)
            with gate(self.root, fcntl.LOCK_SH):
                (self.file or self._begin()).write(f"{name}\n".encode())

    def _begin(self) -> FileIO:
        self.file = FileIO(path := self.root / f"{CLAIMS_PREFIX}{uuid.uuid4().hex}", "x")
        self._end = weakref.finalize(self, _end, self.file, path, os.getpid())
        fcntl.flock(self.file, fcntl.LOCK_EX)
        return self.file

    def close(self) -> None:
        if self.file:
            self._end()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker reads only what its parent has claimed."""
        return Claims, (self.root,)


def _end(file: FileIO, path: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not in a forked worker.
        with suppress(OSError):
            path.unlink()
    file.close()


@contextmanager
def gate(root: Path, kind: int) -> Iterator[None]:
    """Lock a cache's folder. Pruning holds it alone, so that no claim is added between its looking and its removing."""
    descriptor = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)


def claim_while_open(file: FileIO) -> None:
    """Claim an entry that is one file, with no list."""
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_SH)


def is_locked(path: Path) -> bool:
    """Tell whether a process holds a lock on the file. Where that cannot be found out, one may."""
    try:
        with FileIO(path, "r+") as file:  # NFS gives this lock only on a file that is open for writing.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def mark_used(path: Path) -> None:
    """Set a file's access time, which most file systems update seldom or never by themselves."""
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
