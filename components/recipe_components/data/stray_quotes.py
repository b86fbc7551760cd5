"""Tells a quoted cell of several lines from rows that two stray quotes have joined.

A cell `"Wide` and, some rows later, a cell `12"` are valid CSV for one long cell, so no parser can tell. What gives
them away is that each of the joined lines has the cells of a whole row.
"""

import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from recipe_engine import RecipeError

QUOTING_REMEDY = 'Put the whole cell in quotes, and write each quote inside it as "".'

_ROWS_READ_AHEAD = 1000
# Not all of them, because one of the swallowed rows may have a fault of its own.
_SHARE_OF_WHOLE_ROWS = 0.75
# A number's thousands, and what stands in brackets.
_OWN_SEPARATORS = re.compile(r"(?<=\d),(?=\d{3}\b)|[(\[{][^(\[{\n]*[)\]}]")


class Record(NamedTuple):
    line: int
    cells: list[str]


class StrayQuoteCheck:
    def __init__(self, name: str, separator: str, header_line: str) -> None:
        self.name, self.separator = name, separator
        names = [cell.strip() for cell in header_line.split(separator)]
        self.widths = range(max(index for index, cell in enumerate(names) if cell) + 1, len(names) + 1)
        self.is_spaced = f"{separator} " in header_line
        self.quotes_everything = all(re.fullmatch('".*"', cell) for cell in names if cell)

    def checked(self, records: Iterator[Record]) -> Iterator[Record]:
        """Pass the header and the rows on, and refuse one that looks like several.

        Among many real cells of several lines, one will look like rows by chance. So it is let through if the file has
        as many clear ones as the rows that it would have swallowed.
        """
        ahead, clear_cells = deque[Record](), 0
        while record := (ahead.popleft() if ahead else next(records, None)):
            if swallowed := self._rows_swallowed(record.cells):
                if len(record.cells) not in self.widths:
                    raise self._refusal(record)
                if clear_cells < swallowed:
                    ahead.extend(itertools.islice(records, _ROWS_READ_AHEAD - len(ahead)))
                    clear_ahead = sum(_has_line_break(cells) and not self._rows_swallowed(cells) for _, cells in ahead)
                    if clear_cells + clear_ahead < swallowed:
                        raise self._refusal(record)
            else:
                clear_cells += _has_line_break(record.cells)
            yield record

    def _rows_swallowed(self, cells: list[str]) -> int:
        # A writer that quotes even the header leaves no quote astray.
        if self.quotes_everything or not _has_line_break(cells):
            return 0
        text = self.separator.join(
            cell if "\n" in cell and not self._is_one_text(cell, cells) else "cell" for cell in cells
        )
        # The quotes are put back, so that a line with nothing else on it counts.
        lines = (found[0] for found in re.finditer(r"(?m)^.*\S.*$", f'"{text}"'))
        is_whole = [line.count(self.separator) + 1 in self.widths for line in lines]
        looks_like_rows = is_whole[0] and is_whole[-1] and sum(is_whole) >= _SHARE_OF_WHOLE_ROWS * len(is_whole)
        return len(is_whole) - 1 if looks_like_rows else 0

    def _is_one_text(self, cell: str, row: list[str]) -> bool:
        """Tell whether a cell has quotes that its writer doubled, or separators only as prose and code have them."""
        separator = self.separator
        if len(row) not in self.widths:
            return False
        if re.search(f'[^\n{separator}]"|"[^\n{separator}]', cell):
            return True
        # Where a row leaves cells empty, a separator at the edge of a line is just one more of those.
        if all(row):
            cell = cell.replace(f"{separator}\n", "\n") if cell.count(separator) == 1 else cell
            cell = re.sub("\n\t+", "\n", cell)
        is_spaced = self.is_spaced or any(other.startswith(" ") for other in row[1:] if "\n" not in other)
        if separator != "\t" and not is_spaced:
            cell = cell.replace(f"{separator} ", " ")
        return separator not in _OWN_SEPARATORS.sub("", cell)

    def _refusal(self, record: Record) -> RecipeError:
        last = record.line + "".join(record.cells).count("\n")
        return RecipeError(
            f"{self.name}:{record.line}: a quote opens a cell here that ends only on line {last}, though each line "
            f"looks like a row of its own. Is the quote part of the text? {QUOTING_REMEDY} "
            "If the lines really are one cell, say so by putting each of the header's names in quotes."
        )


def _has_line_break(cells: list[str]) -> bool:
    return any("\n" in cell for cell in cells)
