"""A JSON or JSONL file, up to each row's conversation. What the json module reads must give the same rows."""

import io
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from recipe_components.data import image_rows, messages, reply_marks, shapes
from recipe_components.data.examples import MAX_NESTING, BadRow
from recipe_components.data.json_files import json_rows
from recipe_components.data.text_files import read_lines
from recipe_engine import RecipeError

_NAMES = [
    *(name for shape in shapes.SHAPES for name in shape.fields),
    *(*messages._ROLES, *messages._TEXT_KINDS, *messages._ARGUMENT_KEYS, *messages.REASONING_KEYS),
    *(*reply_marks.WEIGHT_KEYS, *image_rows.IMAGE_FIELDS, "texts", "caption", "image_url", "<image>", "label"),
    *("role", "from", "content", "value", "type", "name", "id", "tool_calls", "tool_use", "tool_result", "chosen"),
]
_VALUES = ["null", "true", "false", "NaN", "1e999", "[]", "{}", '""', "[[]]", "[{}]", "[null]", '"\\ud800"', "\r\n"]
WORDS = [word.encode() for word in (*_VALUES, *(f'"{name}"{end}' for name in set(_NAMES) for end in ("", ":")))]

_READERS = [
    shapes.ShapeReader({}, {}),
    shapes.ShapeReader({"answer": "a.b.0"}, {"question": "{question} {endings[label]}"}),
]
_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
_PARTS = [{"type": "thinking", "thinking": "t"}, {"type": "text", "text": "a", "loss": True}]
_ROWS = [
    {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": _PARTS, "weight": 1}]},
    {"messages": [{"role": "assistant", "tool_calls": [_CALL]}, {"role": "tool", "content": [1]}], "tools": [{}]},
    {"messages": [{"role": "model", "content": [{"type": "tool_use", "name": "f", "input": {}}]}], "system": "s"},
    {"messages": [{"role": "user", "content": [{"type": "tool_result", "content": "r"}]}]},
    {"messages": [{"role": "user", "content": [{"type": "image", "url": "a"}, "<image>"]}], "images": ["b"]},
    {"conversations": [{"from": "human", "value": "q"}, {"from": "function_call", "value": '{"name": "f"}'}]},
    {"conversation": [{"human": "q", "assistant": "a", "thinking": "t"}]},
    {"instruction": "q", "input": "", "output": 1.10, "history": [["q", "a"]], "label": True},
    {"prompt": [{"role": "user", "content": "q"}], "completion": "a"},
    {"prompt": "q", "completion": "a", "chosen": "b", "rejected": "c"},
    {"input_ids": [1, 2], "labels": [-100, 2], "attention_mask": [1, 1], "completion_mask": "[0, 1]"},
    {"question": "q", "a": {"b": ["c"]}, "endings": ["d"], "label": 0},
    {"texts": ["a", None], "images": [None, "b"]},
    {"text": "a"},
]


def seeds() -> list[bytes]:
    texts = [json.dumps(row) + "\n" for row in _ROWS]
    texts += [json.dumps(_ROWS[-2:], indent=1), json.dumps({"a": [1], "data": _ROWS[-1:]}), texts[-1] * 2]
    return [bytes([options]) + text.encode() for text in texts for options in (0, 7)]


def read(data: bytes, folder: Path) -> None:
    """The first byte chooses the file's name and the data set's options."""
    options, data = int.from_bytes(data[:1]), data[1:]
    name, reader = ("a.jsonl", "a.json")[options & 1], _READERS[options >> 1 & 1]
    field = "data" if options & 12 == 12 else None
    expected = None if field else _stock_rows(data, reader)
    try:
        lines = read_lines(io.BufferedReader(io.BytesIO(data)), name, None)
        rows = [row for _, row in json_rows(lines, name, reader.is_row, field)]
    except RecipeError:
        assert expected is None, "valid JSON is refused"
        raise
    assert expected is None or json.dumps(rows, default=repr) == expected, "the json module reads other rows"
    for row in (row for row in rows if not isinstance(row, BadRow)):
        with suppress(BadRow):
            reader.read(row)
        with suppress(BadRow):
            reader.read_prompt(row, bool(options & 16))
        with suppress(BadRow):
            parted = image_rows.part(row, image_rows.IMAGE_FIELDS, reader.sources)
            parted.placed(reader.read(parted.row).content)


def _stock_rows(data: bytes, reader: shapes.ShapeReader) -> str | None:
    """Return the rows of an array, or of a row to each line, as JSON. None if the file is neither."""
    if data.count(b"[") + data.count(b"{") > MAX_NESTING:
        return None
    rows: Any
    with suppress(ValueError):
        if isinstance(rows := json.loads(data.decode()), list):
            return json.dumps(rows)
    with suppress(ValueError):
        if (rows := [json.loads(line.decode()) for line in data.splitlines()]) and reader.is_row(rows[0]):
            return json.dumps(rows)
    return None
