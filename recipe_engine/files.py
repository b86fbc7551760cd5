"""Where our caches are, and writing that a crash cannot leave half done and that loses nothing of the user's."""

import filecmp
import itertools
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

log = logging.getLogger(__name__)

# Given a folder that has been replaced and the one in its place, it does away with the first.
Retire = Callable[[Path, Path], None]


def with_home(path: str | Path) -> Path:
    """Expand `~` and `~user`. As in a shell, a name that is no user's stays as it is, where pathlib would raise."""
    return Path(os.path.expanduser(path) if can_name_a_file(path) else path)  # noqa: PTH111


def can_name_a_file(path: str | Path) -> bool:
    try:
        return b"\0" not in os.fsencode(path)
    except UnicodeEncodeError:
        return False


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.partial")
    try:
        draft.write_text(text, encoding="utf-8")
        sync(draft)
    except OSError as error:
        error.filename = str(path)  # A failed write names no file.
        raise
    draft.replace(path)


def _remove(old: Path, new: Path) -> None:
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def published_folder(path: Path, retire: Retire = _remove) -> Iterator[Path]:
    """An empty folder to fill, which takes the place of `path` only once all of it is on disk.

    Args:
        retire: By default, all that the old folder holds is deleted. After a kill it is called again.
    """
    draft = path.with_name(f".{path.name}.partial")
    finish_replacing(path, retire)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for written in (*draft.rglob("*"), draft):
            if written.is_file():  # safetensors makes its files private, whatever the umask says.
                written.chmod(draft.stat().st_mode & 0o666)
            sync(written)
        if path.is_symlink() or path.is_file():
            keep_aside(path, path, "is a link or a file, where a folder is to be written")
        elif path.exists():
            path.rename(_replaced(path))
        draft.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        finish_replacing(path, retire)


def finish_replacing(path: Path, retire: Retire) -> None:
    """Retire the folder that `path` has replaced. If nothing has taken its place yet, put it back."""
    if not os.path.lexists(old := _replaced(path)):
        return
    if not os.path.lexists(path):
        old.rename(path)
    elif old.is_symlink() or path.is_symlink():
        keep_aside(old, path, "had an earlier version")
    else:
        try:
            retire(old, path)
        except OSError as error:  # Such as a subfolder that is read-only. It must not block every later write.
            keep_aside(old, path, f"held files that cannot be moved ({error.strerror})")


def _replaced(path: Path) -> Path:
    return path.with_name(f".{path.name}.replaced")


def move_over(source: Path, target: Path) -> None:
    """Move a file, a link or a folder, and overwrite nothing. Two folders are merged. No link is followed."""
    are_plain = not (source.is_symlink() or target.is_symlink())
    if not os.path.lexists(target):
        source.rename(target)
    elif are_plain and source.is_dir() and target.is_dir():
        for entry in sorted(source.iterdir()):
            move_over(entry, target / entry.name)
        source.rmdir()
    elif are_plain and filecmp.cmp(source, target, shallow=False):
        source.unlink()
    else:
        keep_aside(source, target, "is written anew, and the one that was there may be your work")


def keep_aside(source: Path, place: Path, reason: str) -> None:
    """Move `source` beside `place`, under a name that no reader of models looks for."""
    endings = itertools.chain([".kept"], (f".kept{number}" for number in itertools.count(2)))
    names = (place.with_name(place.name + ending) for ending in endings)
    # What lies beside `source` may be moved there next.
    kept = next(name for name in names if not (os.path.lexists(name) or os.path.lexists(source.with_name(name.name))))
    log.warning(f"{place} {reason}. That is kept as {kept.name}.")
    kept.parent.mkdir(parents=True, exist_ok=True)
    source.rename(kept)


def cache_folder(name: str) -> Path:
    """Return where the cache of that name is kept, unless a recipe says otherwise."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "recipe-run" / name
