"""Files past a stated limit, and encodings that are none."""

import json
import tracemalloc
from pathlib import Path

import pytest

from recipe_components.data import image_rows
from recipe_components.data.examples import MAX_ROW_CHARACTERS, BadRow, MarkedText
from recipe_components.data.file_rows import FileRows
from recipe_components.data.parallel import CHUNK_ROWS, CHUNKS_BEFORE_WORKERS
from recipe_engine import RecipeError
from tests.helpers import chat

DEEP = "[" * 700 + "]" * 700


@pytest.mark.parametrize("name", ["hex", "base64", "rot13", "zlib", "unicode_escape", "idna", "undefined", "utf-9"])
def test_a_codec_that_no_text_file_is_saved_in_is_refused_with_its_line(cli, name):
    Path("my.yaml").write_text(f"_base_: smoke/full\ndataset:\n  encoding: {name}\n")
    for command in ("check", "data", "train"):
        result = cli(command, "my.yaml")
        assert result.status == 2
        assert "my.yaml:3: dataset.encoding must be an encoding of text, such as utf-8 or cp1252" in result.err


@pytest.mark.parametrize("order", ["le", "be"])
def test_naming_utf_16_reads_a_file_with_no_mark_in_either_order(order):
    Path("a.txt").write_text("Café", encoding=f"utf-16-{order}")
    assert [row.value for row in FileRows([Path("a.txt")], bool, "", "utf-16")] == [{"text": "Café"}]


@pytest.mark.parametrize(("name", "form", "between"), [("a.jsonl", "%s", "\n"), ("a.json", "[%s]", ",\n")])
def test_a_deep_row_is_refused_before_it_is_pickled_for_a_worker(read, name, form, between):
    rows = ['{"input_ids": [3, 4]}'] * (CHUNK_ROWS * CHUNKS_BEFORE_WORKERS) + [f'{{"text": "a", "x": {DEEP}}}']
    with pytest.raises(RecipeError, match=f"{name}:{len(rows)}: the row nests deeper than the limit of 64"):
        read(form % between.join(rows), name, num_workers=2)


def test_json_in_a_text_has_the_same_limit_on_nesting(read):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": DEEP}]}
    with pytest.raises(RecipeError, match=":1: the row nests deeper than the limit of 64"):
        read([{"messages": [*chat("q"), call]}])


@pytest.mark.parametrize("quote", ["", '"\n"'], ids=["one line", "several"])
def test_a_table_row_whose_cells_are_too_long_only_together_is_refused_and_not_cut(read, quote):
    half = "x" * (MAX_ROW_CHARACTERS // 2)
    with pytest.raises(RecipeError, match=r"a\.csv:3: .* too long \(over the limit of 16,777,216 characters"):
        read(f"text,a,b,c\na,,,\nb,{half},{quote},{half}\n", "a.csv", on_bad_row="skip")


@pytest.mark.parametrize("is_list", [True, False])
def test_an_object_that_holds_no_known_rows_is_not_kept_past_the_limit(monkeypatch, is_list):
    monkeypatch.setattr("recipe_components.data.json_files.MAX_ROW_CHARACTERS", 50_000)
    members = {f"id{number}": {"title": "x" * 2000} for number in range(2000)}
    Path("a.json").write_text(json.dumps({"items": [*members.values()]} if is_list else members, indent=1))
    tracemalloc.start()
    try:
        (row,) = FileRows([Path("a.json")], lambda row: "text" in row, "")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1_000_000  # The file has 4 MB.
    assert "over the limit" in str(row.value) and f"It has {'items' if is_list else 'id0'}" in str(row.value)


def test_rows_after_a_member_that_is_past_the_limit_are_read(monkeypatch):
    monkeypatch.setattr("recipe_components.data.json_files.MAX_ROW_CHARACTERS", 100)
    Path("a.json").write_text(json.dumps({"index": [{"n": 1}] * 50, "data": [{"text": "a"}]}, indent=1))
    assert [row.value for row in FileRows([Path("a.json")], lambda row: "text" in row, "")] == [{"text": "a"}]


def test_a_refusal_quotes_only_the_ends_of_a_long_text(read):
    with pytest.raises(RecipeError, match=r':1: message 1 has the unknown role "word .*Use system, user') as refusal:
        read([{"messages": [{"role": "word " * 10_000, "content": "user"}]}])
    assert len(str(refusal.value)) < 1200


def test_a_long_number_between_image_marks_makes_a_bad_row():
    text = MarkedText(f"{image_rows.MARK}{'1' * 5000}{image_rows.MARK}", [])
    with pytest.raises(BadRow, match="kept for the place of an image"):
        image_rows.Parted({}, [], []).placed(text)
