"""Quotes that are text, beside cells that Python's csv module has quoted."""

import itertools

import pytest

from recipe_engine import RecipeError
from tests.components.data.test_files import as_csv, expected


def table(separator, opens, closes, between=1, columns=("question", "answer", "note")):
    rows = [[f"{name} {number}" for name in columns] for number in range(between + 3)]
    rows[1][opens], rows[-1][closes] = '"Wide', '12"'
    return "".join(separator.join(row) + "\n" for row in [columns, *rows])


@pytest.mark.parametrize("separator", ["\t", ",", ";", "|", ", "])
@pytest.mark.parametrize("between", [0, 1, 40])
def test_rows_between_two_stray_quotes_in_any_columns_are_refused_with_their_lines(read, separator, between):
    for columns in (("question", "answer"), ("question", "answer", "note")):
        for opens, closes in itertools.product(range(len(columns)), repeat=2):
            with pytest.raises(RecipeError, match=rf"a\.csv:3: a quote opens .* on line {between + 4},"):
                read(table(separator, opens, closes, between, columns), "a.csv", on_bad_row="skip")


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('Title\n\nquestion\tanswer\na\t"Wide\n\nb\tc\nd\t12"\n', 4),
        ('question\tanswer\t"note\na\tb\tc\nd\te\t12"\nf\tg\th\n', 1),
        ('question,answer\na,"two\nlines"\n"b, c","Wide\nd,e\nf,12"\n', 4),
        ('text\tnote\n"Wide\t\nb\t\n12"\t\n', 2),
        ('note\ttext\n\t"Wide\n\tb\n\t12"\n', 2),
        ('question\tanswer\na\t"Wide\nb\tc\nragged\nd\te\nf\t12"\n', 2),
    ],
    ids=["title", "in the header", "beside quoted cells", "last column empty", "first column empty", "ragged"],
)
def test_a_stray_quote_is_found_in_an_untidy_table(read, text, line):
    with pytest.raises(RecipeError, match=rf"a\.tsv:{line}: a quote opens"):
        read(text, "a.tsv")


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize(
    "cell",
    [
        "Hello\nYes, it is; go",
        "def f():\n\tx = 1\n\treturn x",
        "a,b;c\td\n1,2;3\t4",
        'Say "x"\na,b;c\td',
        "Sir,\nthanks",
        "It costs\n$1,200",
        "def f():\n    return g(a,b)",
    ],
)
def test_a_quoted_cell_keeps_its_line_breaks_and_separators(read, shown, separator, cell):
    rows = [{"question": "q", "answer": cell}]
    assert list(map(shown, read(as_csv(rows, separator), "a.csv"))) == expected(rows)


def test_a_cell_that_looks_like_rows_is_read_when_the_file_or_its_header_vouches_for_it(read, shown):
    rows = [{"question": "q", "answer": "Use:\nx,y\n1,2"}]
    with pytest.raises(RecipeError, match="putting each of the header's names in quotes"):
        read(as_csv(rows), "a.csv")
    quoted = as_csv(rows).replace("question,answer", '"question","answer"')
    assert list(map(shown, read(quoted, "a.csv"))) == expected(rows)
    clear = [{"question": "q", "answer": "two\nlines"}] * 2
    for among in (rows + clear, clear + rows):
        assert list(map(shown, read(as_csv(among), "a.csv"))) == expected(among)
