"""Tokenizes a data set once, into a folder named after all that its tokens depend on."""

import hashlib
import itertools
import json
import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout

from recipe_components.caches.claims import ALL_IMAGES, Claims, mark_used
from recipe_components.caches.entries import STORE_FILES
from recipe_components.data.encoding import RowEncoder
from recipe_components.data.examples import Row
from recipe_components.data.file_rows import hash_file
from recipe_components.data.parallel import encode_all
from recipe_components.data.tally import MOST_BAD_ROWS_SHOWN, Tally
from recipe_components.data.token_store import Chunk, is_whole, write_store
from recipe_components.progress import progress_bar
from recipe_engine import OptionError, RecipeError
from recipe_engine.errors import some
from recipe_engine.files import cache_folder, move_over, published_folder, with_home

log = logging.getLogger(__name__)


class RowSource(Protocol):
    names: list[str]
    fraction_read: float

    def content_key(self) -> Any: ...

    def __iter__(self) -> Iterator[Row]: ...


def refuse_bad_rows(tally: Tally, names: Sequence[str], on_bad_row: str) -> None:
    if tally.bad_rows and (on_bad_row == "refuse" or tally.totals.get("refused")):
        more = "There may be more. " if len(tally.bad_rows) >= MOST_BAD_ROWS_SHOWN else ""
        remedy = (
            [] if tally.totals.get("refused") else [f"{more}Mend these rows, or set on_bad_row: skip on the data set."]
        )
        raise RecipeError(*tally.causes(names), *remedy)


class TokenCache:
    def __init__(self, root: Path | None, rebuild: bool, workers: int | None) -> None:
        self.root = with_home(root or cache_folder("data"))
        self.rebuild = rebuild
        self.workers = workers
        self.claims = Claims(self.root)

    def prepare(self, source: RowSource, encoder: RowEncoder, max_rows: int | None, on_bad_row: str) -> Path:
        """The folder of a whole store of these examples. It is not pruned while this object lives."""
        # Our own source is in the key, so that a mended fault is never served from the cache.
        code = (
            [hash_file(file) for file in sorted(Path(__file__).parent.rglob("*.py"))],
            metadata.version("transformers"),
        )
        parts = [code, source.content_key(), encoder.content_key(), max_rows, on_bad_row]
        folder = self.root / hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]
        self.claims.add(folder.name)
        if not self.rebuild and is_whole(folder):
            mark_used(folder / "index.json")
            return folder
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            # One process fills it. Any others on this file system wait here, and then find it whole.
            with _acquired(FileLock(folder.with_suffix(".lock"))):
                if self.rebuild or not is_whole(folder):
                    with closing(Claims(self.root)) as writing, published_folder(folder, _retire) as draft:
                        writing.add(ALL_IMAGES)
                        tally = Tally()
                        with closing(self._chunks(source, encoder, max_rows, on_bad_row, tally)) as chunks:
                            write_store(draft, chunks, tally)
        except OSError as error:
            raise OptionError("cache_dir", f"({self.root}) cannot be written: {error}. Name another.") from error
        return folder

    def _chunks(
        self, source: RowSource, encoder: RowEncoder, max_rows: int | None, on_bad_row: str, tally: Tally
    ) -> Generator[Chunk]:
        with progress_bar(f"Tokenizing {some(source.names, 1)}", 1) as bar:
            for chunk, counted in encode_all(itertools.islice(source, max_rows), encoder, self.workers):
                tally.add(counted)
                refuse_bad_rows(tally, source.names, on_bad_row)
                done = max(source.fraction_read, tally.totals["rows"] / max_rows if max_rows else 0)
                bar.update(done, f"{tally.totals['rows']:,} rows")
                yield chunk
        if not tally.totals.get("examples"):
            raise RecipeError(
                *tally.warnings(source.names), f"{some(source.names)}: there is no example to learn from."
            )


def _retire(old: Path, new: Path) -> None:
    for name in STORE_FILES:
        (old / name).unlink(missing_ok=True)
    move_over(old, new)


def _acquired(lock: FileLock) -> Any:
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another process, which is tokenizing the same data.")
        return lock.acquire()
