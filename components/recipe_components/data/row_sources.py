"""The rows that the options `path` or `rows` name."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from recipe_components.data.cache import RowSource
from recipe_components.data.examples import BadRow, Row
from recipe_components.data.file_rows import FileRows, find_files, hash_file
from recipe_components.data.folders import FileListing
from recipe_components.data.json_files import parse_json
from recipe_components.data.row_lines import BAD_ROW
from recipe_engine import OptionError, RecipeError
from recipe_engine.config.rows import GivenRows


def row_source(
    path: str | Path | Sequence[str | Path] | None,
    rows: Any,
    is_row: Callable[[Any], bool],
    hint: str,
    encoding: str | None = None,
    field: str | None = None,
    text_unit: str = "line",
    listing: FileListing | None = None,
) -> RowSource:
    """Open the files at `path`, or else `rows`, which is an option annotated with `Rows`, or any sequence of mappings.

    Args:
        is_row: Tells a row from a table's title, or from a JSON object that holds the rows.
        hint: Says which fields a table needs.
        listing: It is left with the names of the files that are passed over.
    """
    if rows is not None and path is not None:
        raise OptionError("", "has both rows and a path. Keep one of the two.")
    if rows is not None:
        return ListedRows(GivenRows.of(rows, "rows"))
    if path is None:
        raise OptionError("path", "is missing. Name a file there, or give the data itself in `rows`.")
    files = find_files([Path(own) for own in ([path] if isinstance(path, str | Path) else path)], listing)
    return FileRows(files, is_row, hint, encoding, field, text_unit)


def folders_of(source: RowSource) -> list[Path]:
    """Return where relative paths in the rows start, for each of the source's names."""
    if isinstance(source, ListedRows):
        return [source.rows.folder]
    return [file.parent for file in source.files] if isinstance(source, FileRows) else list(map(Path, source.names))


class ListedRows:
    """The rows that a recipe holds itself. Each has its number, from 1, where a file's row has its line."""

    def __init__(self, rows: GivenRows) -> None:
        self.rows = rows
        self.names = [rows.name]
        self.fraction_read = 0.0
        if not rows.file.is_file():
            raise RecipeError(f"{rows.name}: {rows.file} is gone. Restore it, or give the rows again.")

    def content_key(self) -> Any:
        return hash_file(self.rows.file)

    def __iter__(self) -> Iterator[Row]:
        done, size = 0, self.rows.file.stat().st_size
        with self.rows.file.open("rb") as file:
            for number, line in enumerate(file, 1):
                self.fraction_read = (done := done + len(line)) / size
                yield Row(_parsed(line.decode(errors="surrogateescape").strip()), 0, number)


def _parsed(line: str) -> Any:
    try:
        return BadRow(line.removeprefix(BAD_ROW)) if line.startswith(BAD_ROW) else parse_json(line)
    except BadRow as error:
        return error
