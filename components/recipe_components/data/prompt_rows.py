"""Reads a row as a prompt, with the reply that a metric compares with if it has one."""

import json
from typing import Any

from recipe_components.data.examples import BadRow, MarkedText
from recipe_components.data.fields import as_text, is_absent
from recipe_components.data.messages import Message, as_messages, is_reply, read_messages
from recipe_components.data.shapes import SHAPES, Conversation, ReadRow, Shape, ShapeReader, conversation_of

PROMPTS_HINT = (
    "A prompt is under prompt, messages, question, instruction, problem or query. "
    "For another name, set `columns`, as in columns: {question: title}."
)

_CONVERSATIONS = ("messages", "conversations", "conversation")
# The first that a row has is taken. A file that was prepared for TRL has `prompt` beside the fields that went into it.
_PROMPTS = ("prompt", *_CONVERSATIONS, "instruction", "question", "problem", "query", "input", "text")
_REFERENCES = ("answer", "reference", "target", "completion", "response", "output", "solution")
_CHAT_EXTRAS = ("system", "tools", "functions")


class PromptReader(ShapeReader):
    """Looks only at the prompt's own fields. The others may hold anything, since they are for the rewards."""

    def read_prompt(self, row: Any, is_plain: bool) -> Conversation | str:
        return self.read_request(row, is_plain)[0]

    def read_request(self, row: Any, is_plain: bool = True) -> tuple[Conversation | str, Shape, Message | None]:
        """Return the prompt, its shape, and the reply that ends its messages if one does.

        Args:
            is_plain: Whether a `prompt` that is text is to be continued, and not replied to.
        """
        fields, last = self._fields(row, self.reply_fields), None
        present = sorted((name for name in _PROMPTS if name in fields), key=lambda name: name not in self.made)
        if not present:
            raise BadRow(f"the row has {', '.join(map(str, row))[:200] or 'no fields'}, and no prompt. {PROMPTS_HINT}")
        key = next((name for name in present if not is_absent(fields[name])), present[0])
        shape, value = next(own for own in SHAPES if own.required[0] == key), as_messages(fields[key])
        extras = {name: fields[name] for name in _CHAT_EXTRAS if not is_absent(fields.get(name))}
        if key in _CONVERSATIONS or (key == "prompt" and isinstance(value, list)):
            messages = read_messages(value, key)
            if messages and messages[-1]["role"] == "assistant":
                if key == "prompt":
                    raise BadRow(
                        "the prompt ends in a reply's beginning, which is not continued. End it with a request."
                    )
                last = messages.pop()
        elif not (text := as_text(fields[key], key)).strip() and key in ("prompt", "text"):
            messages = []
        elif key == "text" or (key == "prompt" and is_plain and not extras):
            return text, shape, None
        elif key == "prompt":
            messages = [{"role": "user", "content": text}]
        else:
            asked = shape.read({**fields, shape.required[1]: "?", "reasoning": None}, *shape.required)
            assert isinstance(asked, Conversation)
            messages = asked.messages[:-1]
        if not messages:
            raise BadRow("the prompt is empty. Fill it in.")
        request = conversation_of(messages, extras)
        unweighted = [{name: item for name, item in own.items() if name != "weight"} for own in request.messages]
        return Conversation(unweighted, request.tools), shape, last

    def read(self, row: Any) -> ReadRow:
        """Read the prompt followed by its reference. A short `answer` goes before a worked `solution`."""
        (request, shape, last), fields = self.read_request(row), self._fields(row, ())
        names = sorted(_REFERENCES, key=lambda name: name not in self.made)
        key = next((name for name in names if not is_absent(fields.get(name))), "")
        if not (key or last):
            raise BadRow(
                "the row has no reference to compare a reply with. Add one as `answer`, or use another metric."
            )
        if isinstance(request, str):
            text = request + _as_text(fields[key], key)
            return ReadRow(MarkedText(text, [(len(request), len(text))]), shape.name, [], [])
        replies = _as_replies(as_messages(fields[key]), key) if key or last is None else [last]
        return ReadRow(Conversation([*request.messages, *replies], request.tools), shape.name, [], [])


def _as_replies(value: Any, key: str) -> list[Message]:
    items = value if isinstance(value, list) else [value]
    if items and isinstance(items[-1], dict) and is_reply(items[-1]):
        return read_messages(items[-1:], key)
    return read_messages([{"role": "assistant", "content": _as_text(value, key)}], key)


def _as_text(value: Any, key: str) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else as_text(value, key)
