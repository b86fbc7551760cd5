"""`recipe-run generate --data`."""

import json
import shutil
from pathlib import Path

import pytest

from recipe_components.evaluation.api import generate
from recipe_components.evaluation.row_files import Completions
from tests.helpers import read_jsonl, write_jsonl


def test_each_row_comes_again_in_order_with_its_reply(cli, learned, asked, stock_replies):
    done = cli("generate", learned, "--data", asked, "--to", "out.jsonl", "--batch-size", 3, "--max-new-tokens", 3)
    replies, rows = stock_replies(learned / "model", count=3), read_jsonl("out.jsonl")
    assert [row.pop("cut_off", False) for row in rows] == [len(reply) == 3 for reply in replies]
    assert rows == [row | {"completion": reply} for row, reply in zip(read_jsonl(asked), replies, strict=True)]
    assert "were cut off" in done.err and "asked.jsonl:3" in done.err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "one\r\n\r\ntwo\r\n"),
        ("a.csv", "\ufeffQuestion\none\ntwo\n"),
        ("a.csv", "question;answer\none;\ntwo;2\n"),
        ("a.csv", "id,text\n1,one\n2,two\n"),
        ("a.json", json.dumps({"rows": [{"prompt": "one"}, {"prompt": "two"}]})),
    ],
)
def test_prompts_need_no_reply_in_any_kind_of_file(learned, name, content):
    Path(name).write_text(content, newline="")
    assert [row["completion"] for row in generate(learned, name, max_new_tokens=6)] == ["1", "22"]


def test_replies_that_finish_out_of_order_are_written_in_order(learned, scripted):
    scripted.texts = ["a\u2028", "b\ud800", "c"]
    generate(learned, ["x", "y", "z"], "out.jsonl")
    assert [json.loads(line)["completion"] for line in Path("out.jsonl").read_bytes().splitlines()] == scripted.texts
    scripted.prompts = None
    assert len(generate(learned, ["x", "y", "z"], "out.jsonl")) == 3 and scripted.prompts is None


def test_a_rows_draws_depend_on_the_seed_and_the_row_alone(learned):
    def replies(texts, seed=1, **options):
        rows = generate(learned, texts, temperature=5.0, seed=seed, max_new_tokens=8, **options)
        return [row["completion"] for row in rows]

    first, second, again = replies(["one", "a longer prompt", "one"])
    assert replies(["a longer prompt", "other", "one"], batch_size=1)[::2] == [second, first]
    assert len({first, again, *replies(["one"], seed=2)}) == 3


def test_a_stopped_file_ends_as_an_unbroken_one_does(learned, asked, monkeypatch):
    options, append = {"temperature": 5.0, "max_new_tokens": 8}, Completions.append

    def interrupted(self, row):
        if row["id"] == 2:
            with self.path.open("a") as file:
                file.write('{"id": 2, "quest')
            raise KeyboardInterrupt
        append(self, row)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Completions, "append", interrupted)
        generate(learned, asked, "out.jsonl", **options)
    generate(learned, asked, "out.jsonl", **options)
    generate(learned, asked, "whole.jsonl", seed=json.loads(Path(".out.jsonl.json").read_text())["--seed"], **options)
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--step", 35], "was begun with another model"),
        (["--system", "Be brief."], "was begun with another --system"),
        (["--data", "other.jsonl"], "line 1 of out.jsonl is not a reply to row 1"),
        (["--to", "notes.jsonl"], "is left alone"),
        (["--to", "other.jsonl"], "is left alone"),
        (["--to", "out.csv"], "end the name in .jsonl"),
        (["--prompt", "Hi"], "--prompt has no place beside --data"),
    ],
)
def test_a_file_that_is_not_of_this_command_is_left_alone(cli, learned, asked, flags, words):
    command = ["generate", learned, "--data", asked, "--to", "out.jsonl", "--max-new-tokens", 2]
    assert cli(*command, "--max-rows", 2).status == 0
    write_jsonl(Path("other.jsonl"), [{"question": "Why?"}])
    Path("notes.jsonl").write_text("Mine")
    before = {path: path.read_bytes() for path in Path().glob("*.jsonl")}
    refused = cli(*command, *flags)
    assert refused.status == 2 and words in refused.err
    assert {path: path.read_bytes() for path in Path().glob("*.jsonl")} == before


def test_a_stop_string_ends_a_reply(learned):
    export = shutil.copytree(learned / "model", "export")
    assert generate(export, ["number four"], stop="44") == [{"text": "number four", "completion": ""}]
