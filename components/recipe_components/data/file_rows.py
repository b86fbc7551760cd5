"""The rows of local files."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from recipe_components.data.arrow import without_nulls
from recipe_components.data.csv_files import csv_rows
from recipe_components.data.examples import Row
from recipe_components.data.excel_files import excel_rows
from recipe_components.data.folders import FileListing, short_name
from recipe_components.data.json_files import json_rows
from recipe_components.data.text_files import COMPRESSED_SUFFIXES, plain_name, read_lines, text_rows
from recipe_engine import OptionError, RecipeError, Void
from recipe_engine.errors import first_line, some
from recipe_engine.extras import import_extra

_KINDS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".xlsx": "excel",
    ".xlsm": "excel",
    ".txt": "text",
    ".md": "text",
}


_ENDINGS = f"{' '.join(_KINDS)}, or that and one of {' '.join(COMPRESSED_SUFFIXES)}"


def kind_of(path: Path) -> str | None:
    return _KINDS.get(Path(plain_name(path.name)).suffix)


def data_listing(is_used_otherwise: Callable[[Path], bool] = lambda file: False) -> FileListing:
    return FileListing(kind_of, f"files that end in {' '.join(_KINDS)}", is_used_otherwise)


def find_files(paths: Sequence[Path], listing: FileListing | None = None) -> list[Path]:
    """Find the data files at these paths. `listing` is left with the names of those that are passed over."""
    files, listing = [], listing or data_listing()
    for path in paths:
        found = listing.files_at(path)
        if not found:
            remarks = "".join(f" {warning[0].upper()}{warning[1:]}" for warning in listing.warnings)
            raise OptionError("path", f"names {path}, where there is no data file.{remarks}")
        files += _of_one_kind(found, path, listing) if path.is_dir() else found
    if unknown := [str(file) for file in files if not kind_of(file)]:
        raise OptionError("path", f"names {some(unknown)}. Data must end in one of {_ENDINGS}.")
    listing.excuse([*paths, *files])
    return files


def _of_one_kind(files: list[Path], folder: Path, listing: FileListing) -> list[Path]:
    """Choose a folder's files. Workbooks and zstd files beside another kind are named, and do not stop the run."""
    tables = [file for file in files if kind_of(file) != "excel"] or files
    deciding = [file for file in tables if not _is_named_zstd(file)] or tables
    if len(kinds := {str(kind_of(file)) for file in deciding}) > 1:
        raise OptionError("path", f"holds {' and '.join(sorted(kinds))} files. Choose some, as in {folder}/*.jsonl.")
    others = {file for file in files if kind_of(file) not in kinds}
    listing.pass_over(others, f"a folder gives one kind of file, here {min(kinds)}. To read them, {listing.remedy}.")
    # Unlike gzip, zstd leaves the original beside what it writes.
    originals = {file.parent / plain_name(file.name) for file in files if not _is_named_zstd(file)}
    copies = {file for file in filter(_is_named_zstd, files) if file.parent / plain_name(file.name) in originals}
    listing.pass_over(copies, f"each looks like a copy of a file beside it. To read both, {listing.remedy}.")
    return [file for file in files if file not in others and file not in copies]


def _is_named_zstd(file: Path) -> bool:
    return file.suffix.lower() in (".zst", ".zstd")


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
        self.names = [short_name(file) for file in files]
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
        if kind == "excel":
            return excel_rows(raw, name, self.is_row, self.hint, self.field)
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


def _void_unless_read_as(option: str, *kinds: str) -> Void:
    """Say that an option is only for some kinds of file. Only the endings in `path` are looked at, and no folder."""

    def names_only_others(options: Mapping[str, Any], recipe: object) -> bool:
        paths = options["path"] if isinstance(options["path"], list) else [options["path"]]
        return all(path and kind_of(Path(path)) not in (None, *kinds) for path in paths)

    return Void(option, when=names_only_others, reason="on the kind of file that path names. Remove it.")


VOID_BY_KIND_OF_FILE = (
    _void_unless_read_as("text_unit", "text"),
    _void_unless_read_as("field", "json", "excel"),
    _void_unless_read_as("encoding", "json", "csv", "text"),
    Void("text_unit", "field", "encoding", when=lambda options, recipe: options["rows"], reason="on rows. Remove it."),
)
