"""Files with a line of JSON for each row and its reply."""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from recipe_components.data.examples import BadRow
from recipe_components.data.file_rows import hash_file
from recipe_components.data.row_lines import as_plain
from recipe_engine import RecipeError
from recipe_engine.files import write_atomically

log = logging.getLogger(__name__)

_NEW_FILE = "Name a new file."


def as_line(row: Mapping[str, Any]) -> str:
    # JSON can hold half a character, as an escape. UTF-8 cannot.
    return json.dumps(row, ensure_ascii=False, default=_as_text).encode(errors="backslashreplace").decode() + "\n"


def _as_text(value: Any) -> Any:
    try:
        return as_plain(value)
    except BadRow:  # A reply is not to be lost over a field that is only passed on.
        return str(value)


def with_reply(row: Mapping[str, Any], added: Mapping[str, Any]) -> dict[str, Any]:
    """Join a row and what the model has made of it. A field of the row's that could pass for that is renamed."""
    kept, ours = dict(row), {*added, "cut_off", *(("base", "choice") if "scores" in added else ())}
    for key in (key for key in row if key in ours):
        names = (f"{'original_' * count}{key}" for count in itertools.count(1))
        kept[next(name for name in names if name not in kept)] = kept.pop(key)
    return kept | dict(added)


def record_of(path: Path) -> Path:
    """Name the hidden file that says what has written a file of replies."""
    return path.with_name(f".{path.name}.json")


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, "".join(map(as_line, rows)))


def check_target(path: Path, data: object) -> None:
    """Refuse a place for replies before any work is done."""
    if path.is_dir():
        raise RecipeError(f"--to: {path} is a folder. Name a file, such as replies.jsonl.")
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".gz", ".zst"):
        raise RecipeError(f"--to: replies are written as lines of JSON, so end the name in .jsonl, not {path.suffix}.")
    if isinstance(data, list) and any(_takes_in(own, path) for own in data):
        raise RecipeError(f"--to: {path} is the data itself, or would be read as a part of it. Name another place.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        (trial := path.with_name(f".{path.name}.partial")).touch()
        trial.unlink()
    except OSError as error:
        raise RecipeError(f"--to: {path} cannot be written: {error.strerror}. Name another place.") from error


def _takes_in(data: Path, path: Path) -> bool:
    if data.is_dir():
        return path.resolve().is_relative_to(data.resolve())
    if data.exists():
        return path.exists() and data.samefile(path)
    return fnmatch(str(path.absolute()), str(data.absolute()).replace("**/", "*"))


def check_replaceable(path: Path) -> None:
    """Only the scores of an earlier evaluation may be written over, and only as it has left them."""
    if path.exists() and path.stat().st_size and _recorded(path).get("scores") != hash_file(path):
        raise RecipeError(f"--to: {path} exists and is no earlier evaluation, so it is left alone. {_NEW_FILE}")


def write_scores(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_rows(path, rows)
    write_atomically(record_of(path), json.dumps({"scores": hash_file(path)}))


def _recorded(path: Path) -> dict[str, Any]:
    return _object_in(record_of(path).read_bytes()) if record_of(path).is_file() else {}


class Completions:
    """A file of replies that grows in the order of its rows, and that the same command goes on with.

    What the replies were made with is kept beside it, so that those of two models never end up in one file.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.record = path, record_of(path)
        self.has_lines = path.exists() and path.stat().st_size > 0
        self.earlier = _recorded(path) if self.has_lines else {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            lock = FileLock(name := self.path.with_name(f".{self.path.name}.lock")).acquire(blocking=False)
        except Timeout:
            raise RecipeError(f"--to: another process is writing {self.path}. Let it finish.") from None
        with lock:
            yield
            name.unlink(missing_ok=True)

    def resume(self, rows: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Return the whole lines so far, and drop a last one that was torn."""
        settings = json.loads(json.dumps(settings, default=str))
        if self.earlier and (changed := [key for key in settings if self.earlier.get(key) != settings[key]]):
            raise RecipeError(
                f"--to: {self.path} was begun with another {changed[0]}. Go back to that. Or: {_NEW_FILE}"
            )
        whole, _, torn = (self.path.read_bytes() if self.has_lines else b"").rpartition(b"\n")
        lines = [_object_in(line) for line in whole.split(b"\n")] if whole else []
        strays = (at for at, (line, row) in enumerate(zip(lines, rows, strict=False), 1) if not _answers(line, row))
        if stray := next(strays, None) or (torn and not (lines or self.earlier) and 1):
            problem = f"line {stray} of {self.path} is not a reply to row {stray} of the data"
            raise RecipeError(f"--to: {problem}, so the file is left alone. {_NEW_FILE}")
        if lines and not self.earlier:
            log.warning(f"It is not known which model wrote the {len(lines):,} replies in {self.path}. They are kept.")
        write_atomically(self.record, json.dumps(settings))
        with self.path.open("ab") as file:
            file.truncate(len(whole) + 1 if whole else 0)
        return lines

    def append(self, row: Mapping[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8", newline="") as file:
            file.write(as_line(row))


def _answers(line: Mapping[str, Any], row: Mapping[str, Any]) -> bool:
    added = {key: line[key] for key in ("completion", "cut_off") if key in line}
    return "completion" in line and as_line(line) == as_line(json.loads(as_line(with_reply(row, added))))


def _object_in(text: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        return found if isinstance(found := json.loads(text), dict) else {}
    return {}
