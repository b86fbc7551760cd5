"""Files with a line of JSON for each row and its reply."""

import base64
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from recipe_engine import RecipeError
from recipe_engine.files import write_atomically

log = logging.getLogger(__name__)

_ADDED = ("completion", "cut_off", "reference")
_NEW_FILE = "Name a new file."


def as_line(row: Mapping[str, Any]) -> str:
    # JSON can hold half a character, as an escape. UTF-8 cannot.
    return json.dumps(row, ensure_ascii=False, default=_as_text).encode(errors="backslashreplace").decode() + "\n"


def _as_text(value: Any) -> str:
    """Bytes are an image that a table held, and a data URL is how a line of JSON holds one."""
    return f"data:;base64,{base64.b64encode(value).decode()}" if isinstance(value, bytes) else str(value)


def with_reply(row: Mapping[str, Any], added: Mapping[str, Any]) -> dict[str, Any]:
    """Join a row and what the model has made of it. A `completion` of the row's own is kept, as `reference`."""
    kept = {"reference": row["completion"]} if "completion" in row.keys() & added.keys() else {}
    return kept | {key: value for key, value in row.items() if key != "cut_off"} | dict(added)


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, "".join(map(as_line, rows)))


def check_target(path: Path, data: object) -> None:
    """Refuse a place for replies before any work is done."""
    if path.is_dir():
        raise RecipeError(f"--to: {path} is a folder. Name a file, such as replies.jsonl.")
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".gz", ".zst"):
        raise RecipeError(f"--to: replies are written as lines of JSON, so end the name in .jsonl, not {path.suffix}.")
    if path.exists() and isinstance(data, list) and any(own.exists() and own.samefile(path) for own in data):
        raise RecipeError(f"--to: {path} is the data itself. {_NEW_FILE}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        (trial := path.with_name(f".{path.name}.partial")).touch()
        trial.unlink()
    except OSError as error:
        raise RecipeError(f"--to: {path} cannot be written: {error.strerror}. Name another place.") from error


def check_replaceable(path: Path) -> None:
    """Only the scores of an earlier evaluation may be written over."""
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if "scores" not in _object_in(file.readline()):
                raise RecipeError(f"--to: {path} exists and is no earlier evaluation, so it is left alone. {_NEW_FILE}")


class Completions:
    """A file of replies that grows in the order of its rows, and that the same command goes on with.

    What the replies were made with is kept beside it, so that those of two models never end up in one file.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.record = path, path.with_name(f".{path.name}.json")
        self.has_lines = path.exists() and path.stat().st_size > 0
        self.earlier = _object_in(self.record.read_bytes()) if self.has_lines and self.record.is_file() else {}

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
    added = {key: line[key] for key in _ADDED[:2] if key in line}
    return "completion" in line and as_line(line) == as_line(json.loads(as_line(with_reply(row, added))))


def _object_in(text: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        return found if isinstance(found := json.loads(text), dict) else {}
    return {}
