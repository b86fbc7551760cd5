import tracemalloc
from pathlib import Path

import pytest

from recipe_components.data.file_rows import FileRows

BLANKS = 100_000


@pytest.mark.parametrize(
    ("name", "unit", "form", "texts"),
    [
        ("a.jsonl", "line", '~{"text": "a"}\n~{"text": "b"}\n~', ["a", "b"]),
        ("a.json", "line", '~[{"text": "a"},~{"text": "b"}]~', ["a", "b"]),
        ("a.csv", "line", "~text\na\n~b\n~", ["a", "b"]),
        ("a.txt", "line", "~a\n~b\n~", ["a", "b"]),
        ("a.txt", "paragraph", "~a\n~b\n~", ["a", "b"]),
        ("a.txt", "file", "~a\n\n \n\n\nb\n~", ["a\n\n \n\n\nb"]),
    ],
)
def test_blank_lines_are_counted_and_not_held(name, unit, form, texts):
    Path(name).write_text(form.replace("~", "   \n" * BLANKS))
    tracemalloc.start()
    try:
        rows = list(FileRows([Path(name)], lambda row: "text" in row, "", text_unit=unit))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [row.value for row in rows] == [{"text": text} for text in texts]
    assert rows[0].line == BLANKS + 1 + (name == "a.csv")
    # Holding one run of them takes 6 MB as lines. JSON is read 64 KiB ahead.
    assert peak < 2_000_000


def test_blank_lines_at_the_end_do_not_make_a_file_too_large():
    Path("a.txt").write_text("a\n" + (" " * 2**20 + "\n") * 17)
    assert [row.value for row in FileRows([Path("a.txt")], bool, "", text_unit="file")] == [{"text": "a"}]
