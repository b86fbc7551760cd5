"""Finds tool calls in what a model has written, by the form in which its template writes them."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from recipe_components.data.chat.marks import ANY_MARK, KEY, calling, mark, pieces, shared_end, shared_start
from recipe_components.data.messages import Message

_NAME, _SECOND_KEY = mark("name0"), mark("later")
_DECODER = json.JSONDecoder(strict=False)
# An object as in JSON, but with bare keys and a token in place of each quote.
_OWN_QUOTES = re.compile(rf"\{{{KEY}:(\S+?){mark('value0')}\1\}}")
_WORD = r"[\w.-]+"
# Without it, a search would read the rest of a long word again from each of its letters.
_WORD_START = r"(?<![\w.-])"


class FoundCall(NamedTuple):
    start: int
    name: str
    arguments: dict[str, Any] | None


class CallForm:
    """A call is a name, and then either an object or keys and values between marks of the template's own.

    Args:
        written: Gives what the model is to write for a reply, or nothing if the template refuses that reply.

    Attributes:
        before_calls: What stands once before all the calls of a reply.
    """

    def __init__(self, written: Callable[[Message], str]) -> None:
        before, found, after = written(calling(1)).partition(_NAME)
        two = written(calling(2))
        anchor = shared_end(before, ANY_MARK.split(two.partition(mark("name1"))[0])[-1]) if two else before
        self.before_calls = before.removesuffix(anchor).strip()
        as_json = re.search(rf'\{{\s*"{KEY}"\s*:', after)
        bare = written(_calling_with({})).partition(_NAME)[2]
        middle = after[: as_json.start()] if as_json else shared_start(after, bare)
        lead = rf"{_loosely(anchor)}\s*" if anchor.strip() else _WORD_START
        self.head = re.compile(rf"{lead}(?P<name>{_WORD})\s*{_loosely(middle)}\s*" if found else "(?!)")
        self.pair = None if as_json or not found else _pair_pattern(written)
        self.quote = quoted[1] if (quoted := _OWN_QUOTES.search(after)) else None

    def found_in(self, text: str) -> Iterator[FoundCall]:
        if (start := text.find(self.before_calls)) < 0:
            return
        heads = list(self.head.finditer(text, start))
        for head, end in zip(heads, [*(later.start() for later in heads[1:]), len(text)], strict=False):
            yield FoundCall(head.start(), head["name"], self._arguments(text[head.end() : end]))

    def _arguments(self, text: str) -> dict[str, Any] | None:
        if self.quote:
            quote = re.escape(self.quote)
            bare = rf"(?s){quote}(.*?){quote}|(?<=[{{,])({_WORD})(?=:)"
            text = re.sub(bare, lambda found: json.dumps(found[2] or found[1]), "{" + text)
        if self.quote or not self.pair:
            with suppress(ValueError, RecursionError):
                return whole if isinstance(whole := _DECODER.raw_decode(text)[0], dict) else None
            return None
        arguments, place = {}, 0
        with suppress(ValueError, RecursionError):  # The call's own closing may look like a key with no value.
            while pair := self.pair.search(text, place):
                is_text = pair["text"] is not None
                value, place = (pair["text"], pair.end()) if is_text else _DECODER.raw_decode(text, pair.end())
                arguments[pair["key"]] = value
        return arguments


def _pair_pattern(written: Callable[[Message], str]) -> re.Pattern[str]:
    """Match a key with its text, or else a key up to its value, which is then JSON."""
    texts = written(_calling_with({KEY: mark("first"), _SECOND_KEY: mark("second")})).rpartition(KEY)[2]
    _, opening, between, _, end = ANY_MARK.split(f"{KEY}{texts}{KEY * 4}")[:5]
    before_number = written(_calling_with({KEY: 7007})).rpartition(KEY)[2].partition("7007")[0]
    opening, closing = re.escape(opening), re.escape(shared_start(between, end).rstrip())
    value = rf"{opening}(?P<text>.*?){closing}|{re.escape(before_number)}"
    return re.compile(rf"{_WORD_START}(?P<key>{_WORD})(?:{value})", re.DOTALL)


def _calling_with(arguments: dict[str, Any]) -> Message:
    return calling() | {"tool_calls": [{"type": "function", "function": {"name": _NAME, "arguments": arguments}}]}


def _loosely(text: str) -> str:
    """Return a pattern for a template's own text, with any white space between its pieces."""
    parts = (r"(?P=name)" if piece == _NAME else re.escape(piece) for piece in pieces(text) if piece.strip())
    return r"\s*".join(parts)
