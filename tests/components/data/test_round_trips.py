"""Rows that another writer has saved come back as they were, with their lines. No bytes give a traceback."""

import csv
import gzip
import io
import json
from contextlib import suppress
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from recipe_components.data.examples import BadRow
from recipe_components.data.file_rows import FileRows
from recipe_components.data.shapes import SHAPES, ShapeReader
from recipe_components.data.text_files import zstd
from recipe_engine import RecipeError

READER = ShapeReader({}, {})
HEADER = ["question", "answer"]
TRICKY = [*" ,;|\t\n\"'\\{}[]:#é中🙂\u2028\x85\xa0\x0c", "null", "007", "1,000", '""', "\n\n", "=A1"]
MARKED = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
COMPRESSIONS = {"": bytes, ".gz": gzip.compress, ".zst": zstd.compress}


def texts(without=""):
    characters = st.characters(codec="utf-8", exclude_characters=without)
    pieces = st.sampled_from([piece for piece in TRICKY if set(piece).isdisjoint(without)]) | characters
    return st.lists(pieces, max_size=6).map("".join)


def savings(encodings=(*MARKED, "utf-16-le", "utf-16-be", "gb18030")):
    return st.tuples(
        st.sampled_from(encodings), st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from([*COMPRESSIONS])
    )


# In a file that escapes nothing, these end a line, show that it is no text, and mark its encoding.
cells = texts(without="\r\0\ufeff")
tables = st.lists(st.tuples(cells.filter(str.strip), cells), min_size=1, max_size=5)
gaps = st.lists(st.sampled_from(["", "", "\n", " \n\n"]), min_size=6, max_size=6)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts()
json_rows = st.lists(
    st.fixed_dictionaries({"question": texts(), "answer": scalars}, optional={"more": st.lists(scalars, max_size=2)}),
    min_size=1,
    max_size=4,
)


def rows_in(name, data, **options):
    Path(name).write_bytes(data)
    return [(row.line, row.value) for row in FileRows([Path(name)], READER.is_row, "", **options)]


def saved_and_read(name, text, saving, **options):
    encoding, newline, suffix = saving
    data = COMPRESSIONS[suffix](text.replace("\n", newline).encode(encoding))
    return rows_in(name + suffix, data, encoding=None if encoding.startswith("utf") else encoding, **options)


def laid_out(start, pieces, gaps, between=""):
    """Return the pieces as one text with blank lines among them, and the line on which each starts."""
    text, lines = start, []
    for piece, gap in zip(pieces, gaps, strict=False):
        text += (between if lines else "") + gap
        lines.append(text.count("\n") + 1)
        text += piece
    return text, lines


@pytest.mark.parametrize(
    ("start", "between", "end"),
    [("", "\n", ""), ("", "\n", "\n"), ("[", ", ", "]"), ('{\n"tags": [1], "data": [', ",\n", '], "n": 1.5}\n')],
    ids=["lines", "lines with an end", "array", "held"],
)
@settings(max_examples=40)
@given(json_rows, gaps, savings(), st.sampled_from(["a.json", "a.jsonl"]), st.sampled_from([None, 2]), st.booleans())
def test_json_comes_back(monkeypatch, start, between, end, rows, gaps, saving, name, indent, is_ascii):
    monkeypatch.setattr("recipe_components.data.json_files._READ_AHEAD", 7)
    text, lines = laid_out(
        start, [json.dumps(row, indent=indent, ensure_ascii=is_ascii) for row in rows], gaps, between
    )
    assert saved_and_read(name, text + end, saving) == list(zip(lines, rows, strict=True))


@pytest.mark.parametrize(("name", "separator"), [*(("a.csv", own) for own in ",;|\t"), ("a.tsv", "\t")])
@settings(max_examples=40)
@given(tables, gaps, savings(), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), st.sampled_from(["", "A title\n"]))
def test_a_table_comes_back_unless_a_cell_could_be_rows(name, separator, table, gaps, saving, quoting, title):
    def written(row):
        csv.writer(file := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator="\n").writerow(row)
        return file.getvalue()

    text, (_, *lines) = laid_out(title, map(written, [HEADER, *table]), gaps)
    try:
        found = saved_and_read(name, text, saving)
    except RecipeError as error:
        assert "each line looks like a row of its own" in str(error) and quoting == csv.QUOTE_MINIMAL
        assert any("\n" in cell and separator in cell for row in table for cell in row)
    else:
        assert found == [(line, dict(zip(HEADER, row, strict=True))) for line, row in zip(lines, table, strict=True)]


@pytest.mark.parametrize(("unit", "most_lines", "between"), [("line", 1, "\n"), ("paragraph", 3, "\n\n")])
@settings(max_examples=40)
@given(st.data(), gaps, savings([*MARKED, "gb18030"]))
def test_plain_text_comes_back(unit, most_lines, between, data, gaps, saving):
    line = texts(without="\n\r\0\ufeff").map(str.rstrip).filter(bool)
    rows = data.draw(st.lists(st.lists(line, min_size=1, max_size=most_lines).map("\n".join), min_size=1, max_size=4))
    text, lines = laid_out("", rows, gaps, between)
    expected = [(number, {"text": row}) for number, row in zip(lines, rows, strict=True)]
    assert saved_and_read("a.txt", text, saving, text_unit=unit) == expected
    assert saved_and_read("a.txt", text, saving, text_unit="file") == [(lines[0], {"text": text[len(gaps[0]) :]})]


@settings(max_examples=40)
@given(tables, gaps, st.integers(0, 2), st.booleans())
def test_a_workbook_comes_back(table, gaps, margin, has_inline_text):
    _, numbers = laid_out("", ["\n"] * (len(table) + 1), gaps)
    with xlsxwriter.Workbook(file := io.BytesIO(), {"constant_memory": has_inline_text}) as book:
        sheet = book.add_worksheet()
        for number, row in zip(numbers, [HEADER, *table], strict=True):
            for column, cell in enumerate(row, margin):
                sheet.write_string(number - 1, column, cell)
    rows = [dict(zip(HEADER, row, strict=True)) for row in table]
    assert rows_in("a.xlsx", file.getvalue()) == list(zip(numbers[1:], rows, strict=True))


@settings(max_examples=20)
@given(st.lists(st.fixed_dictionaries({"question": texts(), "answer": st.none() | texts()}), min_size=1, max_size=5))
def test_a_parquet_file_comes_back(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=2)
    assert rows_in("a.parquet", file.getvalue()) == list(enumerate(rows, 1))


def whole_files():
    table = b'question,answer\n"a\nb",c\n'
    lines = b'{"messages": [{"role": "user", "content": "a"}]}\n{"text": "b"}\n'
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"text": "a"}]), parquet := io.BytesIO())
    with xlsxwriter.Workbook(workbook := io.BytesIO(), {"in_memory": True}) as book:
        book.add_worksheet().write_column(0, 0, ["text", "a"])
    return {
        "a.csv": table,
        "a.tsv.zst": zstd.compress(table),
        "a.jsonl": lines,
        "a.jsonl.gz": gzip.compress(lines),
        "a.json": b'{"data": [\n{"text": "a"}, {"text": 1.5}]}',
        "a.txt": "a\n\nb".encode("utf-16"),
        "a.parquet": parquet.getvalue(),
        "a.xlsx": workbook.getvalue(),
    }


WHOLE = whole_files()
noise = st.binary(max_size=40) | texts().map(str.encode)


@pytest.mark.parametrize("name", WHOLE)
@settings(max_examples=40)
@given(st.floats(0, 1), st.sampled_from([0, 1, 4, 10**6]), noise)
def test_any_bytes_in_any_place_give_rows_or_a_refusal_that_names_the_file(name, share, lost, noise):
    at = int(share * len(whole := WHOLE[name]))
    try:
        rows = rows_in(name, data := whole[:at] + noise + whole[at + lost :])
    except RecipeError as error:
        assert str(error).startswith(name)
    else:
        lines = [line for line, _ in rows]
        assert lines == sorted(lines) and all(1 <= line <= len(data) for line in lines)


MESSAGE_KEYS = ["content", "value", "tool_calls", "function_call", "thinking", "weight", "type", "text", "name", "args"]
values = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "a", "text", "tool_use", "tool_result", "{}", "[1]", "["]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(MESSAGE_KEYS), inner, max_size=3),
    max_leaves=4,
)
roles = st.sampled_from(["user", "assistant", "tool", "function_call", 1])
messages = st.builds(dict, st.dictionaries(st.sampled_from(MESSAGE_KEYS), values, max_size=2), role=roles)


@settings(max_examples=150)
@given(st.data(), st.sampled_from(SHAPES))
def test_any_values_in_a_known_shape_are_read_or_make_a_bad_row(data, shape):
    names = [*shape.required, *data.draw(st.lists(st.sampled_from(shape.fields), max_size=1))]
    row = {name: data.draw(st.just("a") | values | st.lists(messages, max_size=2)) for name in names}
    with suppress(BadRow):
        assert READER.read(row).shape == shape.name
