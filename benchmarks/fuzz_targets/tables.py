"""A CSV, TSV or plain text file in any encoding or compression, and a workbook's number formats.

The same bytes also serve as cells, which the csv module writes and which must then be read back as they were.
"""

import csv
import datetime
import gzip
import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from recipe_components.data.csv_files import csv_rows
from recipe_components.data.examples import BadRow
from recipe_components.data.excel_cells import cell_text
from recipe_components.data.shapes import ShapeReader
from recipe_components.data.text_files import read_lines, text_rows, zstd
from recipe_engine import RecipeError

WORDS = [
    *(b"question", b"answer", b"text", b"messages", b"input_ids", b'""', b'","', b'"\n"', b", ", b"\r\n", b"\n\n"),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"\xc2\xa0", b"\xe2\x80\xa8", b"1,000", b"#,##0.00", b"[$-409]", b"_x000D_"),
]

_SHAPES = ShapeReader({}, {})
_ENCODINGS = [None, None, None, "cp1252", "utf-16-le", "shift_jis", "iso2022_jp", "utf-7"]
_VALUES = [0, 7, -1.005, 1e-300, 1.7e308, 10**40, datetime.datetime(2024, 1, 5), datetime.timedelta(-1.5)]


def seeds() -> list[bytes]:
    tables = ['Title\nquestion,answer,\n"a, b","c\nd",\n', 'question\tanswer\n"Wide\ta\nb\tc\nd\t12"\n', "text\na\n"]
    files = [text.encode() for text in tables] + [tables[0].encode("utf-16")]
    files += [gzip.compress(files[0]), zstd.compress(files[0])]
    others = [b"\2a\nb\n\n \n\nc", b'\3a\0b"\0c,\nd\0e', b'\4"$"#,##0.00_);x', b"\4h:mm:ss"]
    return [bytes([kind]) + file for file in files for kind in (0, 1)] + others


def read(data: bytes, folder: Path) -> None:
    """The first byte chooses the kind of file, and the encoding or the writer's options."""
    (options, kind), data = divmod(int.from_bytes(data[:1]), 5), data[1:]
    lines = _lines(data, _ENCODINGS[options % 8])
    if kind < 2:
        for _, row in csv_rows(lines, ("a.csv", "a.tsv")[kind], _SHAPES.is_row, ""):
            with suppress(BadRow):
                _SHAPES.read(row)
    elif kind == 2:
        _check_text(list(lines))
    elif kind == 3:
        _check_written(data.decode(errors="ignore"), ",\t;|"[options % 4], bool(options & 4))
    else:
        for value in (*_VALUES, text := data.decode(errors="ignore")):
            cell_text(value, text)


def _lines(data: bytes, encoding: str | None = None) -> Iterator[str]:
    return read_lines(io.BufferedReader(io.BytesIO(data)), "a", encoding)


def _check_text(lines: list[str]) -> None:
    for unit in ("line", "paragraph", "file"):
        rows = list(text_rows(iter(lines), unit))
        assert [word for _, row in rows for word in row["text"].split()] == "".join(lines).split(), "text is lost"
        assert all(row["text"].startswith(lines[number - 1].rstrip()) for number, row in rows), "a line is miscounted"


def _check_written(text: str, separator: str, quotes_all: bool) -> None:
    cells = text.replace("\r", "").replace("\ufeff", "").split("\0")
    header = ["question", "answer"]
    pairs = list(zip(cells[::2], cells[1::2], strict=False))
    quoting = csv.QUOTE_ALL if quotes_all else csv.QUOTE_MINIMAL
    csv.writer(file := io.StringIO(), delimiter=separator, quoting=quoting).writerows([header, *pairs])
    try:
        rows = [row for _, row in csv_rows(_lines(file.getvalue().encode()), "a.csv", _SHAPES.is_row, "")]
    except RecipeError as error:
        assert not quotes_all and "looks like a row of its own" in str(error), "valid CSV is refused"
        return
    filled = [pair for pair in pairs if [cell.strip() for cell in pair] not in (header, ["", ""])]
    assert rows == [dict(zip(header, pair, strict=True)) for pair in filled], "the cells have changed"
