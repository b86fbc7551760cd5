"""Latents and embeddings on disk, a file for each, named after all that it depends on."""

import hashlib
import json
import logging
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor

from recipe_components.caches.claims import Claims, mark_used
from recipe_components.data.file_rows import hash_file
from recipe_components.storage.safetensors_files import index_safetensors, write_safetensors
from recipe_engine import OptionError, RecipeError
from recipe_engine.files import cache_folder, sync, with_home

log = logging.getLogger(__name__)


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


class LatentCache:
    """What it has been asked about, or has written, is not pruned while it lives."""

    def __init__(self, root: Path | None) -> None:
        self.root = with_home(root or cache_folder("diffusion")).absolute()
        self.claims = Claims(self.root)

    @contextmanager
    def filling(self, name: str) -> Iterator[None]:
        """Let one process fill the cache for a data set. Others on this file system wait, and then find it whole."""
        self.claims.add(name)
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with FileLock(self.root / f"{name}.lock"):
                yield
        except OSError as error:
            raise OptionError("cache_dir", f"({self.root}) cannot be written: {error}. Name another.") from error

    def has(self, key: str) -> bool:
        with suppress(RecipeError):
            return bool(index_safetensors(self._claimed(key, ".safetensors")))
        return False

    def require(self, key: str) -> None:
        """Refuse a cache that lacks an entry, without reading that."""
        if not self._claimed(key, ".safetensors").is_file():
            raise self._lack_of(key)

    def read(self, key: str) -> dict[str, Tensor]:
        try:
            return {name: item.read() for name, item in index_safetensors(self._path(key, ".safetensors")).items()}
        except RecipeError as error:
            raise self._lack_of(key) from error

    def _lack_of(self, key: str) -> RecipeError:
        problem = f"{self._path(key, '.safetensors')} is missing from the cache, or damaged."
        return RecipeError(f"{problem} Run again, without the data set's trust_cache.")

    def write(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        self._publish(self._claimed(key, ".safetensors"), lambda draft: write_safetensors(tensors, draft))

    def note(self, key: str) -> Any:
        with suppress(OSError, ValueError):
            return json.loads(self._claimed(key, ".json").read_text(encoding="utf-8"))
        return None

    def write_note(self, key: str, value: Any) -> None:
        self._publish(self._claimed(key, ".json"), lambda draft: draft.write_text(json.dumps(value), encoding="utf-8"))

    def about(self, path: Path, find: Callable[[Path], Any] = hash_file, anew: bool = False) -> Any:
        """Return a fact about a file, which is kept for as long as its size and its time stay the same."""
        status = path.stat()
        key = key_of(path.resolve(), status.st_size, status.st_mtime_ns, find.__name__)
        if anew or (found := self.note(key)) is None:
            self.write_note(key, found := find(path))
        return found

    def _path(self, key: str, suffix: str) -> Path:
        return self.root / key[:2] / (key + suffix)

    def _claimed(self, key: str, suffix: str) -> Path:
        self.claims.add(key)
        mark_used(path := self._path(key, suffix))
        return path

    def _publish(self, path: Path, write: Callable[[Path], object]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.claims.add(name := uuid.uuid4().hex)
        draft = path.with_name(f".{name}")
        try:
            write(draft)
            if path.suffix == ".safetensors":  # A crash must not leave one of the right size and the wrong contents.
                sync(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
