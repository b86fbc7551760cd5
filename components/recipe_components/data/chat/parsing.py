"""From the text that a model has written back to a message, by the forms that its template writes."""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from recipe_components.data.chat.calls import CallForm, FoundCall
from recipe_components.data.chat.marks import ANSWERING, ASKING, REASONING, TEXT, TOOLS, calling, pieces
from recipe_components.data.chat.reasoning import with_reasoning
from recipe_components.data.chat.renderer import Renderer
from recipe_components.data.examples import BadRow
from recipe_components.data.messages import Message


class ParsedReply(NamedTuple):
    """A reply as a message, and the names of the tools that it calls.

    Calls whose arguments cannot be read stay in the message's content, as they were written.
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
        self.control_token, self.calls = renderer.template.control_token, CallForm(self._written)
        replies = (ANSWERING, with_reasoning(ANSWERING, REASONING), calling() | {"content": TEXT})
        text, reasoned, beside, *calls = map(self._written, (*replies, calling(1), calling(2)))
        self.control_tokens = set(self.control_token.findall("".join([reasoned, *calls])))
        self.before_text, self.before_text_beside_call = (own.partition(TEXT)[0].strip() for own in (text, beside))
        self.is_text_last = bool(beside) and any(self.calls.found_in(self.before_text_beside_call))
        before, found, after = reasoned.partition(REASONING)
        self.opening = (found and before.strip()) or self.reasoning.tags.opening.strip()
        self.closing = pieces(after.strip() or self.reasoning.tags.closing.strip())[0]

    def parse(self, written: str, prompt: str, keeps_reasoning_apart: bool = False) -> ParsedReply:
        written = self.reasoning.tags.opening + written if self.reasoning.opens(prompt) else written
        reasoning, rest = self._reasoning_and_rest(written)
        inline = written.removesuffix(rest) if self.reasoning.keeps_inline and not keeps_reasoning_apart else ""
        found = list(self.calls.found_in(rest))
        if found:
            message = self._with_calls(rest, found) or {"role": "assistant", "content": rest}
        else:
            message = {"role": "assistant", "content": self._text_in(rest, self.before_text)}
        message["content"] = inline + message["content"]
        return ParsedReply(with_reasoning(message, "" if inline else reasoning), [call.name for call in found])

    def _reasoning_and_rest(self, written: str) -> tuple[str, str]:
        before, opened, after = written.partition(self.opening)
        reasoning, closed, rest = after.partition(self.closing)
        if not (opened and closed) or (before.strip() and not self.reasoning.reads_key):
            return "", written
        return reasoning.strip(), rest.lstrip()

    def _with_calls(self, written: str, found: list[FoundCall]) -> Message | None:
        """Return the reply as a message, unless its arguments cannot be read."""
        if any(call.arguments is None for call in found):
            return None
        header = self.before_text_beside_call
        if self.is_text_last:
            text = written.rpartition(pieces(header)[-1])[2]
        else:
            text = written[: found[0].start].rstrip().removesuffix(self.calls.before_calls)
            is_only_header = self.control_token.search(text) and not (header and header in text)
            text = "" if is_only_header else self._text_in(text, header)
        calls = [{"type": "function", "function": {"name": own.name, "arguments": own.arguments}} for own in found]
        message = {"role": "assistant", "content": text.strip(), "tool_calls": calls}
        is_misread = self.calls.pair and self._calls_in(self._written(message)) != self._calls_in(written)
        return None if is_misread else message

    def _calls_in(self, written: str) -> Counter[str]:
        """Return the characters of a reply's calls, whose keys a template may sort, or space in its own way."""
        start = next((call.start for call in self.calls.found_in(written)), 0)
        return Counter("".join(written[start:].split()))

    def _text_in(self, written: str, header: str) -> str:
        if header and header in written:
            return self.control_token.split(written.partition(header)[2].lstrip())[0]
        return self.control_token.sub("", written).lstrip()

    def _written(self, reply: Message) -> str:
        """Return what the model is to write for a reply, less any empty reasoning and the stop token."""
        for tools in (TOOLS, None) if "tool_calls" in reply else (None,):
            with suppress(BadRow):
                (turn,) = self.renderer.render([ASKING, reply], [1], tools).turns
                empty = self.reasoning.empty_block.match(turn.completion)
                return turn.completion[empty.end() if empty else 0 :].removesuffix(turn.stop)
        return ""
