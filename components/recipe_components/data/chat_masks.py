"""Where the replies lie in a rendered conversation, found by rendering it again with one reply swapped for a mark.

This needs nothing of the template, and no text in a message can mislead it, since the text is never searched.
"""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import takewhile
from typing import Any

from recipe_components.data.examples import BadRow, MarkedText
from recipe_components.data.messages import Message
from recipe_engine.errors import first_line

_MARK = "\ue000reply\ue001"
# For templates that print the date: the real one would change the tokens overnight, and so prevent a resume.
_DATE_PARTS = "".join(f" | replace('%{code}', '{datetime(2025, 1, 1):%{code}}')" for code in "YymdbBaAHMS")
_FIXED_DATE = "{% macro strftime_now(layout) %}{{ layout" + _DATE_PARTS + " }}{% endmacro %}\n"
_OTHER_TEMPLATE = "Name another template with tokenizer.chat_template."


class ChatMasks:
    def __init__(self, tokenizer: Any, variables: Mapping[str, Any]) -> None:
        self.variables = variables
        self.tokenizer = tokenizer
        tokens = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        longest_first = sorted(tokens | set(tokenizer.all_special_tokens), key=len, reverse=True)
        self.control_token = re.compile("|".join(map(re.escape, longest_first)) or r"(?!)")
        self.leading_control_token = re.compile(rf"\s*({self.control_token.pattern})")
        self.wants_parts = False
        if not self._shows_a_request():  # Templates made for images read content only as a list of parts.
            self.wants_parts = True
            self.wants_parts = self._shows_a_request()

    def _shows_a_request(self) -> bool:
        try:
            return _MARK in self._render([{"role": "user", "content": _MARK}], None)
        except BadRow:
            return False

    def mark(self, messages: list[Message], labelled: Sequence[int], tools: list[Any] | None = None) -> MarkedText:
        """Render the conversation. Each message whose index is in `labelled` is a label through its stop token."""
        text = self._render(messages, tools)
        self._check_nothing_is_dropped(text, messages, tools)
        spans, ending = [], ""
        for index in labelled:
            head, tail = self._around(messages, index, tools)
            start = self._start(text, head, messages[:index], tools)
            end, ending = self._end(text, tail, start, messages, index, tools)
            spans.append((start, end))
            if "tool_calls" in messages[index]:
                self._check_calls(text, messages, index, tools)
        return MarkedText(text + ending, spans)

    def _content(self, text: str) -> Any:
        return [{"type": "text", "text": text}] if self.wants_parts else text

    def _render(self, messages: list[Message], tools: list[Any] | None, for_reply: bool = False) -> str:
        messages = [turn | {"content": self._content(turn["content"])} for turn in messages]
        try:
            template = self.tokenizer.get_chat_template(None, tools)
            template = _FIXED_DATE + template if "strftime_now" in template else template
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=for_reply,
                **self.variables,
            )
        except Exception as error:  # A template may raise anything.
            raise BadRow(f"the chat template refuses this conversation: {first_line(error)}.") from error

    def _check_nothing_is_dropped(self, text: str, messages: list[Message], tools: list[Any] | None) -> None:
        if tools and text == self._render(messages, None):
            raise BadRow(f"the chat template ignores `tools`, so the model would not see them. {_OTHER_TEMPLATE}")
        for role, index in {message["role"]: index for index, message in enumerate(messages)}.items():
            content = messages[index]["content"].strip()
            # Short text may be there by chance, and a template may rightly rewrite text, so ask with the mark.
            if role == "assistant" or not content or (len(content) > 20 and content in text):
                continue
            marked = [*messages[:index], messages[index] | {"content": _MARK}, *messages[index + 1 :]]
            if not _count_marks(self._render(marked, tools)):
                raise BadRow(f'the chat template leaves out messages from "{role}". Remove them. {_OTHER_TEMPLATE}')

    def _check_calls(self, text: str, messages: list[Message], index: int, tools: list[Any] | None) -> None:
        calls = messages[index]["tool_calls"]
        renamed = [call | {"function": call["function"] | {"name": _MARK}} for call in calls]
        marked = self._render([*messages[:index], messages[index] | {"tool_calls": renamed}], tools)
        if _count_marks(marked) < len(calls):
            raise BadRow(f"the chat template ignores tool_calls, or all but one of them. {_OTHER_TEMPLATE}")
        for arguments in (call["function"]["arguments"] for call in calls):
            if isinstance(arguments, dict) and arguments and str(arguments) in text:
                raise BadRow(f"the chat template writes a call's arguments as Python, not as JSON. {_OTHER_TEMPLATE}")

    def _around(self, messages: list[Message], index: int, tools: list[Any] | None) -> tuple[str, str]:
        """Find what the template writes before and after a plain reply in this place."""
        marked = [*messages[:index], {"role": "assistant", "content": _MARK}]
        try:
            pieces = self._render([*marked, *messages[index + 1 :]], tools).split(_MARK)
        except BadRow:  # Some templates accept a tool's result only after its call.
            pieces = self._render(marked, tools).split(_MARK)
        if len(pieces) != 2:
            fault = "drops or rewrites" if len(pieces) == 1 else "repeats"
            raise BadRow(f"the chat template {fault} the reply in message {index + 1}. {_OTHER_TEMPLATE}")
        return pieces[0], pieces[1]

    def _start(self, text: str, head: str, earlier: list[Message], tools: list[Any] | None) -> int:
        """Find where the model takes over: after the prompt that it gets in use, or else the role's header."""
        prompt = self._render(earlier, tools, for_reply=True) if earlier else head
        if prompt == head and text.startswith(head):
            return len(head)
        if earlier and text.startswith(prompt) and prompt != self._render(earlier, tools):
            return len(prompt)
        shared = len(_shared_start(text, head))
        if head[shared:].strip():
            raise BadRow(
                f"the chat template gives no way to tell where reply {len(earlier) + 1} starts. {_OTHER_TEMPLATE}"
            )
        return shared

    def _end(
        self, text: str, tail: str, start: int, messages: list[Message], index: int, tools: list[Any] | None
    ) -> tuple[int, str]:
        """The end of the reply's stop token, and any text to append so that it has one."""
        is_last = index == len(messages) - 1
        reply_end = len(text) - len(tail)
        if not text.endswith(tail) or reply_end < start or (messages[index].get("tool_calls") and not tail):
            # A tool call may end in a token of its own, or change how the next message is written.
            own = self._render(messages[: index + 1], tools)
            stops = list(self.control_token.finditer(own, start))
            if stops and not own[stops[-1].end() :].strip() and text.startswith(own[: stops[-1].end()]):
                return stops[-1].end(), ""
            if not (is_last and not tail):
                raise BadRow(f"the chat template gives no way to tell where reply {index + 1} ends. {_OTHER_TEMPLATE}")
        # Before a later message, the search must not run on into that message's text.
        closing = tail if is_last else self._between_turns(tools)
        stop = self.leading_control_token.match(tail) or self.control_token.search(_shared_start(tail, closing))
        if stop:
            return reply_end + stop.end(), ""
        if not is_last:
            raise BadRow(
                "the chat template puts no control token after a reply, so the model could not learn to stop. "
                f"Set train_on: last_reply. {_OTHER_TEMPLATE}"
            )
        # The turn ends only with the next role's marker, or with nothing at all.
        between = self._between_turns(tools)
        marker = self.leading_control_token.match(between.removeprefix(tail))
        ending = marker[0] if marker else self.tokenizer.eos_token
        if not ending:
            raise BadRow(f"neither the chat template nor the tokenizer has a token to end a reply. {_OTHER_TEMPLATE}")
        return len(text) + len(ending), ending

    def _between_turns(self, tools: list[Any] | None) -> str:
        turns = [{"role": role, "content": _MARK} for role in ("user", "assistant", "user")]
        return [*self._render(turns, tools).split(_MARK), "", ""][2]


def _count_marks(text: str) -> int:
    """Count the marks in a text, also where the template has written one as JSON."""
    return text.count(_MARK) + text.count(json.dumps(_MARK)[1:-1])


def _shared_start(first: str, second: str) -> str:
    return "".join(pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
