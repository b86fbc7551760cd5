"""Where our caches are, and writing that a crash cannot leave half done."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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


@contextmanager
def published_folder(path: Path) -> Iterator[Path]:
    """An empty folder to fill, which takes the place of `path` only once all of it is on disk."""
    draft, replaced = path.with_name(f".{path.name}.partial"), path.with_name(f".{path.name}.replaced")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for written in (*draft.rglob("*"), draft):
            if written.is_file():  # safetensors makes its files private, whatever the umask says.
                written.chmod(draft.stat().st_mode & 0o666)
            sync(written)
        if path.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            path.rename(replaced)
        draft.rename(path)
        sync(path.parent)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def cache_folder(name: str) -> Path:
    """Return where the cache of that name is kept, unless a recipe says otherwise."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "recipe-run" / name
