"""Rows from CSV and its relatives. Every cell stays the text that it is."""

import csv
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from recipe_components.data.examples import MAX_ROW_CHARACTERS, BadRow
from recipe_components.data.stray_quotes import QUOTING_REMEDY, Record, StrayQuoteCheck
from recipe_components.data.table_headers import MOST_TITLE_ROWS, checked_header, no_header
from recipe_engine import RecipeError

_SEPARATORS = ",\t;|"


def csv_rows(lines: Iterator[str], name: str, is_row: Callable[[Any], bool], hint: str) -> Iterator[tuple[int, Any]]:
    """`hint` says which columns are wanted."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    if not (found := _find_header(lines, name, is_row, hint)):
        return
    number, first, separator = found
    records = _records(itertools.chain([first], lines), name, number, separator, f"{separator} " in first)
    records = StrayQuoteCheck(name, separator, first).checked(records)
    header = checked_header(next(records).cells, f"{name}:{number}")
    for line, cells in records:
        if [cell.strip() for cell in cells] != header:
            yield line, _as_row(header, cells, separator)


def _find_header(
    lines: Iterator[str], name: str, is_row: Callable[[Any], bool], hint: str
) -> tuple[int, str, str] | None:
    """Read up to the first line that some separator cuts into the columns of a known shape. Above it is a title.

    Returns:
        The line's number, its text and the separator. None if the file is blank.
    """
    separators = "\t" + _SEPARATORS if ".tsv" in name.lower() else _SEPARATORS
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(f"{_SEPARATORS} ").strip())
    titles = []
    for number, line in itertools.islice(filled, MOST_TITLE_ROWS + 1):
        splits = {separator: _cells(line, separator) for separator in separators}
        if fitting := [separator for separator, cells in splits.items() if is_row(dict.fromkeys(cells))]:
            return number, line, max(fitting, key=lambda separator: len(splits[separator]))
        titles.append(max(splits.values(), key=len))
    if titles:
        raise no_header(f"{name}:1", titles, hint)
    return None


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:65536]], delimiter=separator, skipinitialspace=True), [])]


def _records(lines: Iterator[str], name: str, first: int, separator: str, is_spaced: bool) -> Iterator[Record]:
    line, size = first, 0

    def within_limit(text: str) -> str:
        """The csv module limits only a cell, and would take each piece of a long line for a row."""
        nonlocal size
        if (size := size + len(text)) > MAX_ROW_CHARACTERS:
            raise csv.Error(f"over the limit of {MAX_ROW_CHARACTERS:,} characters")
        return text

    reader = csv.reader(map(within_limit, lines), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield Record(line, cells)
            line, size = first + reader.line_num, 0
    except csv.Error as error:
        raise RecipeError(
            f"{name}:{line}: a quote in this row is not closed, or the row is too long ({error}). {QUOTING_REMEDY}"
        ) from error


def _as_row(header: list[str], cells: list[str], separator: str) -> dict[str, str] | BadRow:
    named = max(index for index, cell in enumerate(header) if cell) + 1
    if not named <= len(cells) <= len(header) or "".join(cells[named:]).strip():
        remedy = f"Put quotes around any cell that holds {separator!r} or a line break."
        if breaks := "".join(cells).count("\n"):
            remedy += f" Quotes join {breaks + 1:,} lines into this row, so look for a stray one too."
        return BadRow(f"the row has {len(cells)} cells, but the header has {named}. {remedy}")
    return {column: cell for column, cell in zip(header, cells, strict=False) if column}
