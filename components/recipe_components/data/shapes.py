"""Recognises what a row is by its fields, and reads it as a conversation, as plain text or as tokens."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from recipe_components.data.examples import IGNORE_INDEX, BadRow, Example, MarkedText
from recipe_components.data.fields import (
    as_text,
    by_folded_name,
    check_nesting,
    fill,
    folded,
    is_absent,
    look_up,
    placeholders,
)
from recipe_components.data.messages import (
    REASONING_KEYS,
    Message,
    Tools,
    as_list,
    as_messages,
    read_messages,
    read_tools,
)
from recipe_components.data.reply_marks import is_preference, refuse_bad_reply, refuse_preference, unknown_marks

Fields = Mapping[str, Any]

SHAPES_HINT = (
    "Known shapes have messages, conversations, instruction and output, prompt and completion, question and answer, "
    "text, or input_ids. For other names, set `columns`, as in columns: {question: title, answer: body}."
)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: Tools


Content = Conversation | MarkedText | Example


class ReadRow(NamedTuple):
    """A row's content and the name of its shape. The `unknown_marks` are fields that may turn a reply off."""

    content: Content
    shape: str
    unused_fields: list[str]
    unknown_marks: list[str]


@dataclass(frozen=True)
class Shape:
    required: tuple[str, ...]
    optional: tuple[str, ...]
    read: Callable[..., Content]

    @property
    def name(self) -> str:
        return "/".join(self.required)

    @property
    def fields(self) -> tuple[str, ...]:
        return (*self.required, *self.optional)


def conversation_of(messages: list[Message], fields: Fields) -> Conversation:
    if system := as_text(fields.get("system"), "system"):
        if not messages or messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system, "weight": 1}, *messages]
        elif messages[0]["content"] != system:
            raise BadRow("the row has both a system field and another system message. Keep one.")
    return Conversation(messages, read_tools(fields.get("tools") or fields.get("functions")))


def _chat(fields: Fields, key: str) -> Conversation:
    return conversation_of(read_messages(fields[key], key), fields)


def _exchange(fields: Fields, asked: str, answered: str) -> Conversation:
    """The request comes after any context, and before any input."""
    keys = dict.fromkeys(("context", asked, "input"))
    request = "\n\n".join(text for key in keys if (text := as_text(fields.get(key), key)).strip())
    if not request:
        raise BadRow(f"the {asked} is empty. Fill it in.")
    history = as_list(fields.get("history"), "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("history must be a list of [request, reply] pairs.")
    pairs = [*history, (request, _required_text(fields, answered))]
    turns = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    turns[-1][REASONING_KEYS[0]] = fields.get("reasoning")
    return conversation_of(read_messages(turns, "history"), fields)


def _completion(fields: Fields, asked: str, answered: str) -> Content:
    if isinstance(messages := as_messages(fields[asked]), list):
        fields = {**fields, asked: messages, answered: as_messages(fields[answered])}
    if not isinstance(fields[asked], list):
        if not is_absent(fields.get("system")):
            raise BadRow("a prompt and a completion are plain text, with no place for `system`. Put it in the prompt.")
        prompt = as_text(fields[asked], asked)
        text = prompt + _required_text(fields, answered)
        return MarkedText(text, [(len(prompt), len(text))])
    reply = fields[answered]
    if not isinstance(reply, list):
        reply = [reply if isinstance(reply, dict) else {"role": "assistant", "content": reply}]
    context = [message | {"weight": 0} for message in read_messages(fields[asked], asked)]
    return conversation_of(context + read_messages(reply, answered), fields)


def _text(fields: Fields, key: str) -> MarkedText:
    text = _required_text(fields, key)
    return MarkedText(text, [(0, len(text))])


def _required_text(fields: Fields, key: str) -> str:
    if not (text := as_text(fields[key], key)).strip():
        raise BadRow(f"the {key} is empty, so there is nothing to learn. Fill it in.")
    return text


def _tokens(fields: Fields, key: str) -> Example:
    lists = {name: as_list(value, name) for name, value in fields.items() if not is_absent(value)}
    input_ids = lists.get(key, [])
    for name, values in lists.items():
        if len(values) != len(input_ids) or not all(isinstance(value, int) for value in values):
            raise BadRow(f"{name} must be whole numbers, one for each of the {len(input_ids)} input_ids.")
    labels = lists.get("labels", input_ids)
    for mask in ("completion_mask", "assistant_masks"):
        if mask in lists:
            labels = [label if kept else IGNORE_INDEX for label, kept in zip(labels, lists[mask], strict=True)]
    real = [index for index, kept in enumerate(lists.get("attention_mask", [1] * len(input_ids))) if kept]
    if any(labels[index] not in (IGNORE_INDEX, input_ids[index]) for index in real):
        raise BadRow(f"each label must be its own position's token, or {IGNORE_INDEX}. Do not shift the labels.")
    return {"input_ids": [input_ids[index] for index in real], "labels": [labels[index] for index in real]}


_CHAT_EXTRAS = ("system", "tools", "functions")
_EXCHANGE_EXTRAS = ("system", "context", "input", "history", "reasoning")
# A row's own field of such a name often holds a remark on the row, so it counts only where a recipe names it.
_ON_REQUEST = ("reasoning",)

# The first that fits is taken.
SHAPES = [
    Shape(("input_ids",), ("labels", "attention_mask", "completion_mask", "assistant_masks"), _tokens),
    *(Shape((key,), _CHAT_EXTRAS, _chat) for key in ("messages", "conversations", "conversation")),
    Shape(("instruction", "output"), _EXCHANGE_EXTRAS, _exchange),
    Shape(("instruction", "response"), _EXCHANGE_EXTRAS, _exchange),
    Shape(("prompt", "completion"), _CHAT_EXTRAS, _completion),
    Shape(("question", "answer"), _EXCHANGE_EXTRAS, _exchange),
    Shape(("prompt", "response"), _EXCHANGE_EXTRAS, _exchange),
    Shape(("input", "output"), _EXCHANGE_EXTRAS, _exchange),
    Shape(("text",), (), _text),
    Shape(("query", "response"), (*_EXCHANGE_EXTRAS, "tools"), _exchange),
    Shape(("problem", "solution"), _EXCHANGE_EXTRAS, _exchange),
]


class ShapeReader:
    """Reads rows, after making each field in `columns` from the one named, and each in `formats` from its template."""

    reply_fields = frozenset(name for shape in SHAPES for name in (*shape.required[1:], *_ON_REQUEST))

    def __init__(self, columns: Mapping[str, str], formats: Mapping[str, str]) -> None:
        self.columns = dict(columns)
        self.formats = dict(formats)
        self.made = {*columns, *formats}
        self.shapes = [shape for shape in SHAPES if self.made <= set(shape.fields)]
        paths = [*columns.values(), *(name for template in formats.values() for name in placeholders(template))]
        self.sources = {
            name for path in paths for name in (folded(path), *re.findall(r"^[^.\[]+|(?<=\[)\w+", folded(path)))
        }

    def is_row(self, value: Any) -> bool:
        """Tell whether a value is a row, and not a title, a message or an object that holds the rows."""
        if not isinstance(value, dict):
            return False
        names = {folded(name) for name in value}
        if self.sources:
            return bool(self.sources & names)
        inner = value.get("conversations")
        holds_rows = isinstance(inner, list) and bool(inner) and self.is_row(inner[0])
        is_message = names in ({"role", "text"}, {"from", "text"})
        has_shape = any(names.issuperset(shape.required) for shape in self.shapes)
        return not (holds_rows or is_message) and (has_shape or is_preference(names))

    def is_prompt_row(self, value: Any) -> bool:
        """Tell whether a value is a row, though it may lack its reply."""
        if self.is_row(value) or not isinstance(value, dict):
            return self.is_row(value)
        names = {folded(name) for name in value}
        return any(shape.required[0] in names for shape in self.shapes if len(shape.required) > 1)

    def read(self, row: Any) -> ReadRow:
        return self._read(self._fields(row, ()), row)

    def read_prompt(self, row: Any, is_plain: bool) -> Conversation | str:
        """Read a row up to its last reply, which it need not have.

        Args:
            is_plain: Whether a `prompt` that is text is to be continued, and not replied to.
        """
        fields = self._fields(row, self.reply_fields)
        takes_completion = is_plain or "completion" in {*self.made, *fields} or isinstance(fields.get("prompt"), list)
        asking = [
            shape
            for shape in self.shapes
            if shape.required[0] in fields and (takes_completion or "completion" not in shape.required)
        ]
        shape = max(asking, key=lambda own: len(fields.keys() & set(own.fields)), default=None)
        replying = {*(shape.required[1:] if shape else ()), *(self.made & self.reply_fields)}
        absent = {name for name in replying if is_absent(fields.get(name))}
        content = self._read(fields | dict.fromkeys(absent, "?"), row).content
        if isinstance(content, Conversation):
            has_reply = content.messages and content.messages[-1]["role"] == "assistant"
            return Conversation(content.messages[:-1], content.tools) if has_reply else content
        if not isinstance(content, MarkedText):
            raise BadRow("the row has tokens, and no text to prompt with.")
        return content.text[: content.spans[0][0] or None]

    def _fields(self, row: Any, left_out: Collection[str]) -> dict[str, Any]:
        if not isinstance(row, dict):
            raise BadRow('a row must be an object, such as {"messages": [...]}.')
        check_nesting(row)
        own = by_folded_name(row)
        made = {name: look_up(own, path) for name, path in self.columns.items() if name not in left_out}
        made |= {name: fill(template, own) for name, template in self.formats.items() if name not in left_out}
        # A field that went into another must not be used a second time under its own name.
        return {name: value for name, value in own.items() if name not in self.sources} | made

    def _read(self, fields: dict[str, Any], row: Any) -> ReadRow:
        fitting = [shape for shape in self.shapes if fields.keys() >= set(shape.required)]
        if not fitting:
            refuse_preference(fields)
            names = ", ".join(map(str, row))[:200] or "no fields"
            if self.made and any(fields.keys() >= set(shape.required) for shape in SHAPES):
                made = " and ".join(sorted(self.made))
                raise BadRow(f"the row has {names}, a shape with no place for {made}. Mend `columns` or `format`.")
            raise BadRow(f"the row has {names}, which is no known shape. {SHAPES_HINT}")
        filled = (shape for shape in fitting if not all(is_absent(fields[name]) for name in shape.required))
        shape = next(filled, fitting[0])
        used = {name: fields[name] for name in shape.fields if name in (self.made if name in _ON_REQUEST else fields)}
        content = shape.read(used, *shape.required)
        unused = {name: value for name, value in fields.items() if name not in used and not is_absent(value)}
        if len(shape.required) == 1 and not isinstance(content, Conversation):
            # It has no reply that a mark could mean.
            return ReadRow(content, shape.name, list(unused), [])
        refuse_bad_reply(unused)
        messages = content.messages if isinstance(content, Conversation) else []
        if messages and messages[-1]["role"] != "assistant":
            refuse_preference(fields)
        replies = (message for message in messages if message["role"] == "assistant" and message["weight"])
        marks = [name for reply in replies for name in unknown_marks(reply) if name != "weight"]
        return ReadRow(content, shape.name, list(unused), [*unknown_marks(unused), *marks])
