"""The rows of local files."""

import glob
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import xxhash

from recipe_components.data.arrow import without_nulls
from recipe_components.data.csv_files import csv_rows
from recipe_components.data.examples import Row
from recipe_components.data.json_files import json_rows
from recipe_components.data.text_files import read_lines, text_rows
from recipe_engine import OptionError, RecipeError
from recipe_engine.errors import first_line, some
from recipe_engine.extras import import_extra

_KINDS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".txt": "text",
    ".md": "text",
}


def kind_of(path: Path) -> str | None:
    return _KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def matching_files(path: Path, is_wanted: Callable[[Path], object]) -> list[Path]:
    """A file, those of a pattern, or a folder's wanted ones. In natural order, so that part-2 comes before part-10."""
    matched: Iterable[Path]
    if path.is_dir():
        matched = (file for file in path.rglob("*") if is_wanted(file) and _is_data(file.relative_to(path)))
    else:
        matched = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    return sorted((file for file in matched if file.is_file()), key=_natural_order)


def find_files(paths: Sequence[Path]) -> list[Path]:
    files = []
    for path in paths:
        found = matching_files(path, kind_of)
        if path.is_dir() and len(kinds := {str(kind_of(file)) for file in found}) > 1:
            raise OptionError("path", f"holds {' and '.join(sorted(kinds))} files. Choose some, as in {path}/*.jsonl.")
        if not found:
            raise OptionError("path", f"names {path}, where there is no data file.")
        files += found
    if unknown := [str(file) for file in files if not kind_of(file)]:
        raise OptionError(
            "path", f"names {some(unknown)}. Data must end in one of {' '.join(_KINDS)}, or that and .gz."
        )
    return files


def _is_data(path: Path) -> bool:
    return path.stem.lower() not in ("readme", "license") and not any(part[0] in "._" for part in path.parts)


def _natural_order(path: Path) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]


def hash_file(path: Path, algorithm: Any = xxhash.xxh3_128) -> str:
    """Hash a file, by default as fast as it can be read, because every start hashes all of the data."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, algorithm).hexdigest()
    except OSError as error:
        raise RecipeError(f"{path} cannot be read: {error.strerror}.") from error


class FileRows:
    def __init__(
        self,
        files: list[Path],
        is_row: Callable[[Any], bool],
        hint: str,
        encoding: str | None = None,
        field: str | None = None,
        text_unit: str = "line",
    ) -> None:
        self.files = files
        self.names = [str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file) for file in files]
        self.is_row, self.hint = is_row, hint
        self.encoding = encoding
        self.field = field
        self.text_unit = text_unit
        self.fraction_read = 0.0

    def content_key(self) -> Any:
        return [(kind_of(file), hash_file(file)) for file in self.files], self.encoding, self.field, self.text_unit

    def __iter__(self) -> Iterator[Row]:
        sizes = [file.stat().st_size for file in self.files]
        done, total = 0, max(sum(sizes), 1)
        for index, file in enumerate(self.files):
            with file.open("rb") as raw:
                for count, (line, value) in enumerate(self._read(raw, kind_of(file), self.names[index])):
                    if count % 256 == 0:
                        self.fraction_read = (done + raw.tell()) / total
                    yield Row(value, index, line)
            done += sizes[index]

    def _read(self, raw: Any, kind: str | None, name: str) -> Iterator[tuple[int, Any]]:
        if kind == "parquet":
            return enumerate(_parquet_rows(raw, name), 1)
        lines = read_lines(raw, name, self.encoding)
        if kind == "json":
            return json_rows(lines, name, self.is_row, self.field)
        return csv_rows(lines, name, self.is_row, self.hint) if kind == "csv" else text_rows(lines, self.text_unit)


def _parquet_rows(raw: Any, name: str) -> Iterator[Any]:
    parquet = import_extra("pyarrow.parquet", "parquet")
    try:
        for batch in parquet.ParquetFile(raw).iter_batches(batch_size=256):
            yield from map(without_nulls, batch.to_pylist())
    except (OSError, ValueError) as error:
        raise RecipeError(f"{name} is not a readable Parquet file: {first_line(error)}.") from error
