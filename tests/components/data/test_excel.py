"""Workbooks from XlsxWriter, which lays them out as Excel does and shares no code with the reader."""

import datetime
import io
import sys
import zipfile

import openpyxl
import pytest
import xlsxwriter

from recipe_components.data.excel_files import MAX_WORKBOOK_BYTES
from recipe_engine import RecipeError
from tests.components.data.test_files import ROWS, expected
from tests.helpers import chatml

HEADER = ["question", "answer"]
TABLE = [HEADER, *(list(row.values()) for row in ROWS)]


def workbook(**sheets):
    """A cell is a value, or a tuple of a value, its number format and a formula's stored result."""
    data = io.BytesIO()
    with xlsxwriter.Workbook(data, {"in_memory": True}) as book:
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            for number, row in enumerate(rows):
                for column, cell in enumerate(row):
                    value, look, *stored = cell if isinstance(cell, tuple) else (cell, "General")
                    sheet.write(number, column, value, book.add_format({"num_format": look}), *stored)
    return data.getvalue()


def edited(data, old, new):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(result, "w") as target:
        parts = {name: source.read(name) for name in source.namelist()}
        assert any(old in part for part in parts.values())
        for name, part in parts.items():
            target.writestr(name, part.replace(old, new))
    return result.getvalue()


@pytest.mark.parametrize(
    "sheets",
    [
        {"Data": TABLE},
        {"Data": [["Questions of 2024"], *[[]] * 30, [" Question", "ANSWER "], TABLE[1], [" ", ""], TABLE[2]]},
        {"Data": [[None, *row] for row in [*TABLE[:2], HEADER, TABLE[2]]]},
        {"Notes": [["Ask Ann"]], "Empty": [], "Template": [HEADER], "Data": TABLE},
    ],
    ids=["clean", "title and blank rows", "margin and header again", "other sheets"],
)
@pytest.mark.parametrize("name", ["a.xlsx", "a.XLSM"])
def test_an_untidy_workbook_reads_as_the_clean_one(read, shown, sheets, name):
    assert list(map(shown, read(workbook(**sheets), name))) == expected(ROWS)


def test_a_sheet_that_states_too_small_a_size_is_read_whole(read, shown):
    data = edited(workbook(Data=TABLE), b'<dimension ref="A1:B3"/>', b'<dimension ref="A1"/>')
    assert list(map(shown, read(data, "a.xlsx"))) == expected(ROWS)


def test_cells_are_the_text_that_excel_shows(read, shown):
    moment = datetime.datetime(2024, 1, 5, 9, 30, 15)
    cases = [
        (42.0, "42"),
        (0.1 + 0.7, "0.8"),
        (0.00001, "0.00001"),
        (True, "TRUE"),
        ("007", "007"),
        ("#N/A", "#N/A"),
        ("a\r\nb", "a\nb"),
        ((7, "000"), "007"),
        ((1.1, "0.00"), "1.10"),
        ((2.675, "0.00"), "2.68"),
        ((0.125, "0%"), "13%"),
        ((-1234.5, '"$"#,##0.00'), "-$1,234.50"),
        ((3, '0 "kg"'), "3 kg"),
        ((moment.date(), "dd/mm/yyyy"), "2024-01-05"),
        ((moment, "yyyy-mm-dd hh:mm:ss"), "2024-01-05 09:30:15"),
        ((moment.time(), "hh:mm"), "09:30"),
        ((1.5, "[h]:mm"), "36:00"),
        (("=6*7", "General", 42), "42"),
        (('="a"&"b"', "General", "ab"), "ab"),
    ]
    dataset = read(workbook(Data=[HEADER, *(["q", cell] for cell, _ in cases)]), "a.xlsx")
    assert list(map(shown, dataset)) == [chatml("q", text) for _, text in cases]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [(("=1/0", "General", "#DIV/0!"), "holds the error #DIV/0!"), ("=1+1", "is a formula with no stored value")],
)
def test_a_cell_with_no_usable_value_is_a_bad_row_even_in_an_optional_column(read, shown, cell, cause):
    data = workbook(Data=[["Title"], [*HEADER, "system"], TABLE[1], [], ["q", "a", cell], TABLE[2]])
    with pytest.raises(RecipeError, match=rf"a\.xlsx:5: the cell C5 {cause}"):
        read(data, "a.xlsx")
    assert list(map(shown, read(data, "a.xlsx", on_bad_row="skip"))) == expected(ROWS)


def test_a_formula_from_openpyxl_has_no_stored_value(read):
    book, data = openpyxl.Workbook(), io.BytesIO()
    for row in ([*HEADER, "system"], ["q", "a", "=A2"]):
        book.active.append(row)
    book.save(data)
    with pytest.raises(RecipeError, match=r"a\.xlsx:2: the cell C2 is a formula with no stored value"):
        read(data.getvalue(), "a.xlsx")


def test_a_computed_zero_and_a_computed_empty_text_are_values(read, shown):
    data = workbook(Data=[[*HEADER, "system"], ["q", "=1-1", ('=""', "General", "blank")]])
    data = edited(edited(data, b' fullCalcOnLoad="1"', b""), b"<v>blank</v>", b"<v></v>")
    assert list(map(shown, read(data, "a.xlsx"))) == [chatml("q", "0")]


def test_a_cell_merged_over_rows_belongs_to_each_of_them(read):
    rows = [[*HEADER, "system"], ["a", "b", "Be brief."], ["c", "d"], [], ["e", "f"]]
    ranges = b'</sheetData><mergeCells><mergeCell ref="C2:D4"/></mergeCells>'
    merged = read(edited(workbook(Data=rows), b"</sheetData>", ranges), "merged.xlsx")
    rows[2].append("Be brief.")
    assert len(merged) == 3 and list(merged) == list(read(workbook(Data=rows), "filled.xlsx"))


def test_a_cell_under_no_name_is_listed_as_unused(read):
    assert "Fields not used: column d" in read(workbook(Data=[HEADER, ["q", "a", None, "x"]]), "a.xlsx").summary


def test_field_chooses_among_sheets_that_hold_rows(read, shown):
    data = workbook(Train=TABLE[:2], Test=[HEADER, TABLE[2]])
    with pytest.raises(RecipeError, match=r"the sheets Train, Test hold rows\. Choose with `field: Train`"):
        read(data, "a.xlsx")
    with pytest.raises(RecipeError, match=r"no sheet named Tets\. Did you mean Test"):
        read(data, "a.xlsx", field="Tets")
    assert list(map(shown, read(data, "a.xlsx", field="Test"))) == expected(ROWS[1:])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: workbook(Data=[["title", "body"], ["a", "b"]]), "no header names known columns. It has title, body"),
        (lambda: workbook(Data=[[], [*HEADER, "answer"], list("abc")]), "a.xlsx:2: two columns are named answer"),
        (lambda: workbook(Data=TABLE)[:-40], "not a readable Excel workbook"),
        (lambda: edited(workbook(Data=TABLE), b"</sheetData>", b""), "not a readable Excel workbook"),
        (lambda: edited(workbook(Data=TABLE), b'<row r="3"', b'<row r="3000000000"'), "over 1,048,576 rows"),
    ],
)
def test_a_faulty_workbook_is_refused(read, make, cause):
    with pytest.raises(RecipeError, match=cause):
        read(make(), "a.xlsx", on_bad_row="skip")


def test_a_workbook_that_expands_past_the_limit_is_refused(read):
    data = io.BytesIO(workbook(Data=TABLE))
    with zipfile.ZipFile(data, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive, archive.open("x", "w") as part:
        for _ in range(MAX_WORKBOOK_BYTES // 2**20):
            part.write(bytes(2**20))
    with pytest.raises(RecipeError, match="over the limit of 536,870,912"):
        read(data.getvalue(), "a.xlsx")


def test_a_missing_extra_is_named(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(RecipeError, match=r"needs openpyxl.*\[excel\]"):
        read(workbook(Data=TABLE), "a.xlsx")
