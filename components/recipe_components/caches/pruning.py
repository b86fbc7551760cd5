"""Chooses entries to remove, and removes them."""

import fcntl
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from recipe_components.caches.claims import gate
from recipe_components.caches.entries import CacheFolder, Entry
from recipe_engine import RecipeError


@contextmanager
def held_still(folders: Iterable[CacheFolder]) -> Iterator[None]:
    """Have runs that start meanwhile wait before they claim an entry. Those that are training go on."""
    with ExitStack() as stack:
        for root in sorted({folder.root.resolve() for folder in folders if folder.root.is_dir()}):
            try:
                stack.enter_context(gate(root, fcntl.LOCK_EX))
            except OSError as error:
                problem = f"{root} cannot be locked ({error.strerror}), so it is not known what runs are using."
                raise RecipeError(f"{problem} Delete its entries by hand when none runs.") from error
        yield


def chosen(entries: Sequence[Entry], older_than: float | None, max_size: int | None) -> list[Entry]:
    """Choose the leftovers, and each entry that either limit calls for, or with no limit all. None is in use.

    Args:
        older_than: Seconds since its last use.
        max_size: The bytes that all entries together may take. Those that were used longest ago go first.
    """
    size, now = sum(entry.nbytes for entry in entries if entry.cache), time.time()
    takes_all, found = older_than is None and max_size is None, []
    for entry in sorted(entries, key=lambda entry: entry.last_used):
        is_old = older_than is not None and now - entry.last_used > older_than
        is_over = max_size is not None and size > max_size
        if not entry.is_in_use and (takes_all or is_old or is_over or not entry.cache):
            found.append(entry)
            size -= entry.nbytes if entry.cache else 0
    return found


def remove(entry: Entry) -> None:
    """Remove an entry's files one by one, and a folder only if that leaves it empty."""
    try:
        for file in entry.files:
            file.unlink(missing_ok=True)
    except OSError as error:
        raise RecipeError(f"{error.filename} cannot be removed: {error.strerror}. Check who owns it.") from error
    with suppress(OSError):
        entry.path.rmdir()


def remove_emptied(folder: CacheFolder, removed: Iterable[Entry]) -> None:
    """Remove the subfolders that pruning has left empty, unless a run may be about to write in them."""
    parents = {file.parent for entry in removed for file in entry.files}
    parents.update(folder.root.glob("[0-9a-f][0-9a-f]") if folder.is_usual else ())
    for parent in () if folder.claimed else parents:
        if parent.parent == folder.root:
            with suppress(OSError):
                parent.rmdir()
