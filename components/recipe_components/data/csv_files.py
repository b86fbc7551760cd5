"""Rows from CSV and its relatives. Every cell stays the text that it is."""

import csv
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from recipe_components.data.examples import MAX_ROW_CHARACTERS, BadRow
from recipe_engine import RecipeError

_SEPARATORS = ",\t;|"
_MOST_TITLE_LINES = 20


def csv_rows(lines: Iterator[str], name: str, is_row: Callable[[Any], bool], hint: str) -> Iterator[tuple[int, Any]]:
    """`hint` says which columns are wanted."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    start = list(itertools.islice(lines, _MOST_TITLE_LINES + 1))
    if not "".join(start).strip():
        return
    skipped, separator = _find_header(start, name, is_row, hint)
    is_spaced = f"{separator} " in start[skipped]
    reader = csv.reader(
        itertools.chain(start[skipped:], lines), delimiter=separator, skipinitialspace=is_spaced, strict=True
    )
    line = skipped + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        if twice := [cell for cell in header if cell and header.count(cell) > 1]:
            raise RecipeError(f"{name}:{line}: two columns are named {twice[0]}. Rename one.")
        line = skipped + reader.line_num + 1
        for cells in reader:
            if "".join(cells).strip() and [cell.strip() for cell in cells] != header:
                yield line, _as_row(header, cells, separator)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise RecipeError(
            f"{name}:{line}: a quote in this row is not closed, or the row is too long ({error}). "
            'Put the whole cell in quotes, and write each quote inside it as "".'
        ) from error


def _find_header(start: list[str], name: str, is_row: Callable[[Any], bool], hint: str) -> tuple[int, str]:
    """The first line that some separator cuts into the columns of a known shape. What is above it is a title."""
    separators = "\t" + _SEPARATORS if ".tsv" in name.lower() else _SEPARATORS
    for index, line in enumerate(start):
        splits = {separator: _cells(line, separator) for separator in separators}
        fitting = [separator for separator, cells in splits.items() if is_row(dict.fromkeys(cells))]
        if fitting:
            return index, max(fitting, key=lambda separator: len(splits[separator]))
    columns = max((_cells(line, separator) for line in start[:3] for separator in separators), key=len)
    raise RecipeError(f"{name}:1: no header names known columns. It has {', '.join(columns)[:200]}. {hint}")


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:65536]], delimiter=separator, skipinitialspace=True), [])]


def _as_row(header: list[str], cells: list[str], separator: str) -> dict[str, str] | BadRow:
    named = max(index for index, cell in enumerate(header) if cell) + 1
    if not named <= len(cells) <= len(header) or "".join(cells[named:]).strip():
        remedy = f"Put quotes around any cell that holds {separator!r} or a line break."
        return BadRow(f"the row has {len(cells)} cells, but the header has {named}. {remedy}")
    return {column: cell for column, cell in zip(header, cells, strict=False) if column}
