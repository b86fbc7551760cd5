import csv
import gzip
import io
import json
import os
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from recipe_components.data import ChatDataset
from recipe_components.data.examples import MAX_ROW_CHARACTERS
from recipe_engine import RecipeError, load_recipe
from tests.helpers import chat, chatml, random_text, write_jsonl

ROWS = [{"question": "Café, or thé?", "answer": 'Say "both";\nthen go.'}, {"question": "2 | 3", "answer": "007"}]


def gzipped(data):
    """With no time in it, because it may be part of a test's name, on which parallel workers must agree."""
    return gzip.compress(data, mtime=0)


def as_csv(rows, separator=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_jsonl(rows, **settings):
    return "".join(json.dumps(row, ensure_ascii=False, **settings) + "\n" for row in rows)


def as_parquet(rows):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data)
    return data.getvalue()


LAYOUTS = {
    "lines.jsonl": as_jsonl,
    "lines.json": as_jsonl,
    "pretty.jsonl": lambda rows: as_jsonl(rows, indent=1),
    "array.json": json.dumps,
    "array.jsonl": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "held.json": lambda rows: json.dumps({"version": 1.25, "authors": [{"name": "x"}], "data": rows, "n": 12}),
    "commas.csv": as_csv,
    "semicolons.csv": lambda rows: as_csv(rows, ";"),
    "bars.csv": lambda rows: as_csv(rows, "|"),
    "tabs.TSV": lambda rows: as_csv(rows, "\t"),
}
SAVINGS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "gzip": lambda text: gzipped(text.encode("utf-16")),
}


def expected(rows):
    return [chatml(row["question"], row["answer"]) for row in rows]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("saving", SAVINGS)
def test_any_rows_come_back_whole_and_in_order_from_any_file(read, shown, monkeypatch, saving, seed):
    monkeypatch.setattr("recipe_components.data.json_files._READ_AHEAD", 7)
    chance = random.Random(f"{saving} {seed}")
    rows = [{"question": random_text(chance), "answer": random_text(chance)} for _ in range(chance.randint(1, 30))]
    for name, layout in LAYOUTS.items():
        assert list(map(shown, read(SAVINGS[saving](layout(rows)), name))) == expected(rows), name
    assert list(map(shown, read(as_parquet(rows), "rows.parquet"))) == expected(rows)


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "Exported questions, 2024\n,\n" + text,
        lambda text: "sep=,\n" + text,
        lambda text: text.replace("question,answer", " Question , ANSWER"),
        lambda text: text + ",\n\n",
        lambda text: text.replace("2 | 3", "question,answer\n2 | 3"),
    ],
    ids=["title", "excel's hint", "letter case", "empty cells", "header again"],
)
def test_an_untidy_table_reads_as_the_clean_one(read, shown, edit):
    assert list(map(shown, read(edit(as_csv(ROWS)), "rows.csv"))) == expected(ROWS)


def test_a_code_page_is_refused_until_it_is_named(read, shown):
    data = as_csv(ROWS).encode("cp1252")
    with pytest.raises(RecipeError, match=r"rows\.csv:2: this is not utf-8 text.*encoding: cp1252"):
        read(data, "rows.csv", on_bad_row="skip")
    assert list(map(shown, read(data, "rows.csv", encoding="cp1252"))) == expected(ROWS)


@pytest.mark.parametrize("layout", ["commas.csv", "lines.jsonl"])
def test_text_that_looks_like_something_else_stays_text(read, shown, layout):
    rows = [{"question": "q", "answer": text} for text in ("2024-01-05", "007", "NA", "None", "TRUE", "null", "1.10")]
    assert list(map(shown, read(LAYOUTS[layout](rows), layout))) == expected(rows)


def test_one_field_may_have_several_types(read, shown):
    rows = [{"messages": chat("q", content)} for content in ("42", "null", [{"type": "text", "text": "x"}], 7)]
    text = as_jsonl(rows) + '{"question": "q", "answer": 1.10}\n'
    assert list(map(shown, read(text))) == [chatml("q", reply) for reply in ("42", "null", "x", "7", "1.10")]


def test_a_key_that_first_appears_late_is_kept(read, shown):
    dataset = read([ROWS[1]] * 3000 + [ROWS[1] | {"system": "Be brief."}])
    assert shown(dataset[3000]).startswith("<|im_start|>system\nBe brief.")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "a.csv",
            'question,answer\n"two\nlines",fine\nOne, two,three\n',
            "a.csv:4: the row has 3 cells, but the header has 2",
        ),
        ("a.csv", "question,answer,\nOne, two,three\n", "a.csv:2: the row has 3 cells"),
        ("a.csv", "question,answer\nonly\n", "a.csv:2: the row has 1 cells"),
        ("a.csv", 'question,answer\na,b\n"open,b\nc,d\n', "a.csv:3: a quote in this row is not closed"),
        ("a.csv", "question,answer,answer\na,b,c\n", "two columns are named answer"),
        ("a.csv", "title;body\na;b\n", "It has title, body.*set `columns`"),
        ("a.jsonl", '{"question": "a", "answer": "b"}\n\n{"question": "a",\n', "a.jsonl:3: this is not valid JSON"),
        ("a.jsonl", "{'question': 'a'}\n", "a.jsonl:1: this is not valid JSON"),
        ("a.jsonl", '{"question": "a", "answer": "\\ud83d"}', "a.jsonl:1: the text has half a character"),
        (
            "a.json",
            '[\n{"question": "a", "answer": "b"},\n{"question": "a"}\n]',
            "a.json:3: the row has question, which",
        ),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "a.json:3: this is not valid JSON: expected a comma"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b', "a.json:3: this is not valid JSON: unterminated"),
        ("a.json", '[{"text": "a"},', "a.json:1: this is not valid JSON"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "both train and test hold rows"),
        ("a.jsonl", "", "no example"),
        ("a.jsonl.gz", gzipped(as_jsonl(ROWS).encode())[:-12], "damaged or cut short"),
        ("a.parquet", b"PAR1", "not a readable Parquet file"),
        ("a.csv", b"PK\3\4\0\0", "it is not text"),
        ("a.xls", b"PK", "Data must end in one of"),
        ("a.xlsx", b"PK", "not a readable Excel workbook"),
        pytest.param("a.jsonl", '{"text": "a", "x": ' + "[" * 65 + "]" * 65 + "}", "limit of 64 levels", id="deep"),
        pytest.param("a.json", "[" * 10**6, "limit of 64 levels", id="very deep"),
        pytest.param("a.jsonl", json.dumps({"messages": chat(*"ab" * 501)}), "limit of 1,000", id="many messages"),
    ],
)
def test_a_faulty_file_is_refused_with_its_place_and_cause(read, name, content, cause):
    with pytest.raises(RecipeError, match=cause):
        read(content, name)


@pytest.mark.parametrize(
    ("name", "form"), [("a.jsonl", '{"text": "%s"}'), ("a.json", '[{"text": "%s"}]'), ("a.txt", "%s")]
)
def test_a_row_over_the_size_limit_is_refused(read, name, form):
    with pytest.raises(RecipeError, match=r":1: the row is over the limit of 16,777,216 characters"):
        read(form % ("a" * (MAX_ROW_CHARACTERS + 9)), name)


def test_skipped_rows_are_counted_and_placed(read, shown):
    dataset = read("{oops\n" + as_jsonl([ROWS[0], {"question": "q", "answer": ""}, ROWS[1]]), on_bad_row="skip")
    assert list(map(shown, dataset)) == expected(ROWS)
    assert all(part in dataset.warnings[0] for part in ("2 of 4 rows skipped", "rows.jsonl:1: ", "rows.jsonl:3: "))


def test_field_chooses_among_the_lists_of_an_object(read, shown):
    assert list(
        map(shown, read(json.dumps({"train": ROWS[:1], "test": ROWS[1:]}), "a.json", field="test"))
    ) == expected(ROWS[1:])


@pytest.mark.parametrize(
    ("unit", "texts"), [("line", ["a", " b", "c"]), ("paragraph", ["a\n b", "c"]), ("file", ["a\n b\n\n\nc"])]
)
def test_plain_text_is_cut_into_the_unit_asked_for(read, shown, unit, texts):
    found = [shown(example).replace("⟦", "") for example in read("\na\n b\n\n\nc\n", "a.txt", text_unit=unit)]
    assert found == [f"{text}<|im_end|>⟧" for text in texts]


@pytest.mark.parametrize("path", ["parts", "parts/*.jsonl", "**/part-*", ["parts/part-2.jsonl", "parts/part-10.jsonl"]])
def test_folders_and_patterns_are_read_in_natural_order(tokenizer, shown, path):
    Path("parts").mkdir()
    Path("parts/README.md").write_text("About these.")
    write_jsonl(Path("parts/part-2.jsonl"), ROWS[:1])
    write_jsonl(Path("parts/part-10.jsonl"), ROWS[1:])
    spec = load_recipe("smoke/full", {"dataset.path": path}).specs["dataset"]
    assert list(map(shown, spec.build({"tokenizer": tokenizer}, {}))) == expected(ROWS)


def test_a_name_with_brackets_is_a_name_before_it_is_a_pattern(cli, shown):
    write_jsonl(Path("x1.jsonl"), ROWS[:1])
    write_jsonl(Path("x[1].jsonl"), ROWS[1:])
    assert (
        shown(json.loads(cli("data", "smoke/full", "--dataset.path", "x[1].jsonl", "--json").out)) == expected(ROWS)[1]
    )


def test_a_file_rewritten_with_the_same_size_and_time_is_read_again(tokenizer, shown):
    path = write_jsonl(Path("a.jsonl"), [{"question": "q", "answer": "old"}])
    ChatDataset(path, tokenizer=tokenizer)
    before = path.stat()
    write_jsonl(path, [{"question": "q", "answer": "new"}])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shown(ChatDataset(path, tokenizer=tokenizer)[0]) == chatml("q", "new")
