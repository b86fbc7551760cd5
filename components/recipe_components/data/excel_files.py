"""Rows from an Excel workbook.

openpyxl reads it, because it tells errors and formulas from empty cells, gives number formats, and streams a sheet.
"""

import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from recipe_components.data.examples import MAX_ROW_CHARACTERS, BadRow, too_large
from recipe_components.data.excel_cells import cell_text
from recipe_components.data.table_headers import MOST_TITLE_ROWS, checked_header, no_header
from recipe_engine import RecipeError
from recipe_engine.errors import first_line, some, suggest
from recipe_engine.extras import import_extra

MAX_WORKBOOK_BYTES = 2**29
_MOST_SHEET_ROWS = 2**20  # Excel's own limit.
_MERGED_RANGE = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')


class _SheetRow(NamedTuple):
    """The filled cells of a row, by their column's letter. `fault` is set if one has no usable value."""

    number: int
    cells: dict[str, str]
    fault: BadRow | None


def excel_rows(
    raw: Any, name: str, is_row: Callable[[Any], bool], hint: str, field: str | None
) -> Iterator[tuple[int, Any]]:
    """Read the sheet that `field` names, or else the only one with rows under a known header."""
    workbook = _Workbook(raw, name)
    if field is not None and field not in workbook.titles:
        known = suggest(field, workbook.titles, f"It has {some(workbook.titles, 12)}.")
        raise RecipeError(f"{name}: there is no sheet named {field}.{known}")
    tables, unknown, has_header = {}, [], False
    for title in workbook.titles if field is None else [field]:
        rows, above = workbook.rows(title), []
        for row in itertools.islice(rows, MOST_TITLE_ROWS + 1):
            if is_row(dict.fromkeys(row.cells.values())):
                has_header = True
                if first := next(rows, None):
                    tables[title] = row, itertools.chain([first], rows)
                break
            above.append(list(row.cells.values()))
        unknown += [max(above[:3], key=len)] if above else []
    if len(tables) > 1:
        raise RecipeError(
            f"{name}: the sheets {some(tables, 12)} hold rows. Choose with `field: {next(iter(tables))}`."
        )
    if unknown and not has_header:
        raise no_header(f"{name}:1", unknown, hint)
    for header, body in tables.values():
        yield from _under_header(header, body, name)


def _under_header(header: _SheetRow, rows: Iterator[_SheetRow], name: str) -> Iterator[tuple[int, Any]]:
    names = dict(zip(header.cells, checked_header(header.cells.values(), f"{name}:{header.number}"), strict=True))
    columns = {letter: column for letter, column in names.items() if column}
    for number, cells, fault in rows:
        if {letter: text.strip() for letter, text in cells.items()} != names:
            # A cell under no name gets one, so that it is listed among the fields that are not used.
            unnamed = {f"column {letter}": text for letter, text in cells.items() if letter not in columns}
            yield number, fault or unnamed | {column: cells.get(letter, "") for letter, column in columns.items()}


class _Workbook:
    def __init__(self, raw: Any, name: str) -> None:
        self.openpyxl = import_extra("openpyxl", "excel")
        self.raw, self.name = raw, name
        with self._refusing_damage(), zipfile.ZipFile(raw) as archive:
            # zipfile gives no more of a member than the size that it declares.
            if (size := sum(member.file_size for member in archive.infolist())) > MAX_WORKBOOK_BYTES:
                raise RecipeError(
                    f"{name} expands to {size:,} bytes, over the limit of {MAX_WORKBOOK_BYTES:,} for a workbook. "
                    "Save its sheet as CSV."
                )
            # A writer that computes nothing stores 0 for each formula, and asks Excel to compute them on opening.
            # openpyxl reports that request for every workbook, so it is read here.
            settings = b"".join(archive.read(part) for part in archive.namelist() if part == "xl/workbook.xml")
            self.is_uncomputed = bool(re.search(rb'fullCalcOnLoad="(1|true)"', settings))
        self.with_formulas = self._load(data_only=False)
        self.titles: list[str] = [sheet.title for sheet in self.with_formulas.worksheets]

    @cached_property
    def with_values(self) -> Any:
        """openpyxl gives either formulas or their stored values, so a sheet with formulas is read twice."""
        return self._load(data_only=True)

    def rows(self, title: str) -> Iterator[_SheetRow]:
        """Yield the rows that have anything in them."""
        stored, merged = None, dict[str, tuple[int, tuple[Any, Any]]]()
        with self._refusing_damage():
            last_rows = _merged_down(self.with_formulas[title])
            for number, cells in _numbered_rows(self.with_formulas[title]):
                if number > _MOST_SHEET_ROWS:
                    raise ValueError(f"a sheet has over {_MOST_SHEET_ROWS:,} rows")
                values = cells
                if any(cell.data_type == "f" for cell in cells):
                    stored = stored or _numbered_rows(self.with_values[title])
                    values = next(own for at, own in stored if at == number)
                filled = [pair for pair in zip(cells, values, strict=True) if pair[0].value is not None]
                # A merged cell is shown in each of its rows, and stored only in the first.
                from_above = [pair for last, pair in merged.values() if number <= last] if filled else []
                for pair in filled:
                    if last := last_rows.get((pair[0].column_letter, number)):
                        merged[pair[0].column_letter] = last, pair
                row = self._row(number, filled + from_above)
                if row.fault or "".join(row.cells.values()).strip():
                    yield row

    def _row(self, number: int, cells: list[tuple[Any, Any]]) -> _SheetRow:
        texts, fault = {}, None
        for written, cell in cells:
            # A formula whose result is empty text has the type "str" and no value.
            is_missing = cell.value is None and cell.data_type != "str"
            if written.data_type == "f" and (is_missing or (self.is_uncomputed and cell.value == 0)):
                remedy = "Open the workbook in Excel and save it, or store the cell as text."
                fault = fault or BadRow(f"the cell {cell.coordinate} is a formula with no stored value. {remedy}")
            elif cell.data_type == "e":
                fault = fault or BadRow(f"the cell {cell.coordinate} holds the error {cell.value}. Mend or clear it.")
            elif text := cell_text(cell.value, cell.number_format):
                texts[cell.column_letter] = text
        if sum(map(len, texts.values())) > MAX_ROW_CHARACTERS:
            return _SheetRow(number, {}, too_large())
        return _SheetRow(number, texts, fault)

    def _load(self, data_only: bool) -> Any:
        # It warns of styles and extensions that it would lose in saving.
        with self._refusing_damage(), warnings.catch_warnings(action="ignore"):
            return self.openpyxl.load_workbook(self.raw, read_only=True, data_only=data_only, keep_links=False)

    @contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except (RecipeError, MemoryError):
            raise
        except Exception as error:  # openpyxl has no error of its own for damage, and raises whatever it runs into.
            raise RecipeError(
                f"{self.name} is not a readable Excel workbook ({first_line(error)}). It is damaged, cut short, in "
                "another format or locked with a password. Copy it again, or save it from Excel as .xlsx."
            ) from error


def _merged_down(sheet: Any) -> dict[tuple[str, int], int]:
    """Find the last row of each merged cell, by its column and first row. A streamed sheet does not report them."""
    last_rows, text = {}, b""
    with sheet._get_source() as source:
        while piece := source.read(2**20):
            text = text[-100:] + piece
            for column, first, last in _MERGED_RANGE.findall(text):
                last_rows[column.decode(), int(first)] = int(last)
    return last_rows


def _numbered_rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    # Some writers state too small a size for a sheet, and openpyxl would stop there.
    sheet.reset_dimensions()
    return enumerate(sheet.iter_rows(), 1)
