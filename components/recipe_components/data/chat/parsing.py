"""From the text that a model has written back to a message, by the forms that its template writes."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from recipe_components.data.chat.marks import (
    ANSWERING,
    ANY_MARK,
    ASKING,
    KEY,
    REASONING,
    TEXT,
    TOOLS,
    calling,
    mark,
    pieces,
    shared_end,
)
from recipe_components.data.chat.reasoning import with_reasoning
from recipe_components.data.chat.renderer import Renderer
from recipe_components.data.examples import BadRow
from recipe_components.data.messages import Message

_NAME = mark("name0")


class ParsedReply(NamedTuple):
    """A reply as a message, and the names of the tools that it calls.

    Calls whose arguments are not a JSON object stay in the message's content, as they were written.
    """

    message: Message
    called: list[str]


class ReplyParser:
    """Reads replies that have their control tokens, less the one that they stopped on.

    Attributes:
        control_tokens: Those that the template writes inside a call or around reasoning.
    """

    def __init__(self, renderer: Renderer) -> None:
        self.renderer, self.reasoning = renderer, renderer.reasoning
        text, reasoned, call, calls = map(
            self._completion, (ANSWERING, with_reasoning(ANSWERING, REASONING), calling(1), calling(2))
        )
        self.control_tokens = set(renderer.template.control_token.findall(reasoned + call + calls))
        self.before_text = self._without_empty_block(text.partition(TEXT)[0]).strip()
        before, found, after = self._without_empty_block(call).partition(_NAME)
        between = ANY_MARK.split(calls.partition(mark("name1"))[0])[-1]
        anchor = shared_end(before, between) if calls else before
        self.before_calls = before.removesuffix(anchor).strip()
        as_json = re.search(rf'\{{\s*"{KEY}"\s*:', after)
        middle = after[: as_json.start()] if as_json else "".join(pieces(after.lstrip())[:1])
        self.has_json = bool(as_json)
        self.call = re.compile(rf"{_loosely(anchor)}\s*(?P<name>[\w.-]+)\s*{_loosely(middle)}\s*" if found else "(?!)")

    def parse(self, written: str, prompt: str, keeps_reasoning_apart: bool = False) -> ParsedReply:
        written = self.reasoning.tags.opening + written if self.reasoning.opens(prompt) else written
        reasoning, rest = self._reasoning_and_rest(written)
        inline = written.removesuffix(rest) if self.reasoning.keeps_inline and not keeps_reasoning_apart else ""
        found = list(self.call.finditer(rest))
        calls = [call for match in found if (call := self._call(match))]
        if calls and len(calls) == len(found):
            text = rest[: found[0].start()].rstrip().removesuffix(self.before_calls)
            message = {"role": "assistant", "content": inline + self._text_in(text, True), "tool_calls": calls}
        else:
            message = {"role": "assistant", "content": inline + (rest if found else self._text_in(rest, False))}
        return ParsedReply(with_reasoning(message, "" if inline else reasoning), [match["name"] for match in found])

    def _reasoning_and_rest(self, written: str) -> tuple[str, str]:
        opening, closing = (tag.strip() for tag in self.reasoning.tags)
        before, opened, after = written.partition(opening)
        reasoning, closed, rest = after.partition(pieces(closing)[0])
        if not (opened and closed) or (before.strip() and not self.reasoning.reads_key):
            return "", written
        return reasoning.strip(), rest.lstrip()

    def _text_in(self, written: str, is_before_call: bool) -> str:
        control_token = self.renderer.template.control_token
        if self.before_text and self.before_text in written:
            written = written.partition(self.before_text)[2].lstrip()
            return control_token.split(written)[0]
        if is_before_call:  # What stands between control tokens there is a header, and no text.
            return "" if control_token.search(written) else written.strip()
        return control_token.sub("", written)

    def _call(self, match: re.Match[str]) -> dict[str, Any] | None:
        with suppress(ValueError, RecursionError):
            if self.has_json and isinstance(arguments := _DECODER.raw_decode(match.string, match.end())[0], dict):
                return {"type": "function", "function": {"name": match["name"], "arguments": arguments}}
        return None

    def _completion(self, reply: Message) -> str:
        for tools in (TOOLS, None) if "tool_calls" in reply else (None,):
            with suppress(BadRow):
                (turn,) = self.renderer.render([ASKING, reply], [1], tools).turns
                return turn.completion.removesuffix(turn.stop)
        return ""

    def _without_empty_block(self, text: str) -> str:
        return text[found.end() :] if (found := self.reasoning.empty_block.match(text)) else text


_DECODER = json.JSONDecoder(strict=False)


def _loosely(text: str) -> str:
    """Return a pattern for a template's own text, with any white space between its pieces."""
    parts = (r"(?P=name)" if piece == _NAME else re.escape(piece) for piece in pieces(text) if piece.strip())
    return r"\s*".join(parts)
