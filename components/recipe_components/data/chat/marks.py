"""Words that no real text has, and the messages that are made of them to ask a template what it does."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from recipe_components.data.messages import Message


def mark(name: object) -> str:
    """Letters and digits alone, so that no template escapes or trims it."""
    return f"Zq7{name}7qZ"


ANY_MARK = re.compile(r"Zq7[a-z0-9]+?7qZ")
REQUEST, TEXT, REASONING, RESULT, TOOL = map(mark, ("request", "text", "reasoning", "result", "tool"))
KEY = mark("key")

_PIECE = re.compile(rf"{ANY_MARK.pattern}|<[^<>\s]*>|\[[^\[\]\s]*\]|(?:(?!Zq7)\w)+|.", re.DOTALL)

_PARAMETERS = {"type": "object", "properties": {KEY: {"type": "string", "description": "A value."}}, "required": [KEY]}
TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "A tool.", "parameters": _PARAMETERS}}]
ASKING: Message = {"role": "user", "content": REQUEST}
ANSWERING: Message = {"role": "assistant", "content": TEXT}
RETURNING: Message = {"role": "tool", "content": RESULT}


def marked_call(number: int) -> dict[str, Any]:
    arguments = {KEY: mark(f"value{number}")}
    return {"type": "function", "function": {"name": mark(f"name{number}"), "arguments": arguments}}


def calling(count: int = 1) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [marked_call(number) for number in range(count)]}


def pieces(text: str) -> list[str]:
    """Cut a template's own text into tags, words and single characters."""
    return _PIECE.findall(text)


def shared_start(first: str, second: str) -> str:
    """Return what two texts begin with alike. It never ends inside a tag, as `<think>` and `</think>` would have it."""
    return "".join(_alike(pieces(first), pieces(second)))


def shared_end(first: str, second: str) -> str:
    return "".join(_alike(pieces(first)[::-1], pieces(second)[::-1])[::-1])


def _alike(first: Sequence[str], second: Sequence[str]) -> list[str]:
    return [pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
