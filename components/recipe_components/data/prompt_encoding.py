"""From a row to a prompt that the model is to reply to, with the row's fields kept for the rewards."""

import json
from functools import cached_property
from typing import Any

from recipe_components.data.chat.template import control_token_of
from recipe_components.data.encoding import RowEncoder
from recipe_components.data.examples import IGNORE_INDEX, BadRow, EncodedRow, Example, MarkedText, Row
from recipe_components.data.image_rows import IMAGE_FIELDS, part
from recipe_components.data.lengths import TooLong
from recipe_components.data.prompt_digests import digest_of, digests_in
from recipe_components.data.prompt_style import PromptStyle
from recipe_components.data.prompter import Prompter
from recipe_components.data.prompting import Prompting
from recipe_components.data.shapes import SHAPES, Conversation, ReadRow, ShapeReader, request_in
from recipe_components.data.tally import Tally
from recipe_engine.rng import derive_seed

PROMPTS_HINT = (
    "A prompt is under prompt, question, instruction, problem, query or messages. "
    "For another name, set `columns`, as in columns: {question: title}."
)
_ANY_REPLY = {"role": "assistant", "content": "?"}
_ASKING = {name for shape in SHAPES for name in shape.fields} - ShapeReader.reply_fields


def key_of(row: Any) -> int:
    """Hash a row's fields, whatever their order."""
    return derive_seed(json.dumps(row, sort_keys=True, default=str))


class PromptReader(ShapeReader):
    """A row's other fields may hold anything, since only the rewards read them."""

    def read_request(self, row: Any) -> ReadRow:
        fields = self._fields(row, self.reply_fields)
        # Which reply a row has can tell a request from a text to continue.
        asking = {name: value if name in _ASKING else None for name, value in fields.items()}
        if not any(shape.required[0] in asking for shape in self.shapes):
            raise BadRow(f"the row has {', '.join(map(str, row))[:200] or 'no fields'}, and no prompt. {PROMPTS_HINT}")
        is_plain = asking.keys().isdisjoint(("system", "tools", "functions", "response"))
        known = {name: value for name, value in asking.items() if name in _ASKING or name in ShapeReader.reply_fields}
        return self._with_any_reply(known, row, is_plain)._replace(unused_fields=[], unknown_marks=[])


class PromptEncoder(RowEncoder):
    """A row gives one example with no label, or none if it is too long. Its tokens are those of `generate`."""

    shapes: PromptReader

    def __init__(self, plain: RowEncoder, shapes: PromptReader, processor: Any) -> None:
        vars(self).update(vars(plain), shapes=shapes)
        self.processor = processor

    def content_key(self) -> Any:
        return super().content_key(), "prompts"

    def _encode(self, row: Row, tally: Tally) -> EncodedRow:
        if isinstance(row.value, BadRow):
            raise row.value
        read, events = self.shapes.read_request(row.value), set[str]()
        parted = part(row.value, [name for name in IMAGE_FIELDS[:-1] if name not in self.shapes.sources], ())
        if parted.listed or parted.named:
            raise BadRow("the row has images, and replies are sampled for text alone. Remove the row.")
        request, examples = _request_of(read), list[Example]()
        if isinstance(request, Conversation):
            self._look_at(request, events, tally)
            digests = digests_in(Conversation([*request.messages, _ANY_REPLY], None))
            note: dict[str, Any] = {"request": request.messages, "tools": request.tools}
        else:
            if self._text_tokenizer.tokenizer.chat_template and not self._control_token.search(request):
                events.add("no template")
            digests, note = [digest_of([request])], {"request": request, "tools": None}
        if self._fits(len(tokens := self._prompter.prompt(request).inputs["input_ids"][0].tolist()), events):
            note |= {"row": row.value, "key": key_of(row.value), "place": [row.file, row.line]}
            plain = json.loads(json.dumps(note, default=str))  # A table's cell may hold a date.
            examples.append({"input_ids": tokens, "labels": [IGNORE_INDEX] * len(tokens), "note": plain})
            tally.count("prompts")
        encoded = EncodedRow(examples, False, digests if examples else [])
        tally.note_row(row, read, encoded, events)
        return encoded

    def _look_at(self, request: Conversation, events: set[str], tally: Tally) -> None:
        """Note what the user is to be warned of, and the token with which the template ends a reply."""
        template = self._renderer.template
        if any(template.control_token.search(own["content"]) for own in request.messages):
            events.add("control token")
        if request.tools and template.lacks_only_tools:
            events.add("no tools")
        if template.missing_header:
            events.add("no header")
        tally.stop_tokens = [self._stop_token]

    def _fits(self, length: int, events: set[str]) -> bool:
        most, context = self.limits.max_length, self.limits.context
        if most and length > most:
            if self.limits.on_long_row == "refuse":
                remedy = "Raise it, or set on_long_row to drop."
                raise TooLong(f"the prompt has {length:,} tokens, over the max_length of {most:,}. {remedy}")
            events.add("too long")
            return False
        if context and length >= context.tokens:
            raise BadRow(
                f"the prompt has {length:,} tokens, which leaves no room for a reply in the model's context of "
                f"{context.tokens:,}. Set max_length on the data set, to drop such rows."
            )
        return True

    @cached_property
    def _stop_token(self) -> int:
        (turn,) = self._renderer.render([{"role": "user", "content": "Why?"}, _ANY_REPLY], [1], None).turns
        return self.tokenizer.convert_tokens_to_ids(turn.stop)

    @cached_property
    def _control_token(self) -> Any:
        return control_token_of(self.tokenizer)

    @cached_property
    def _prompter(self) -> Prompter:
        variables = dict(self.template_variables)
        prompting = Prompting(PromptStyle(is_plain=True), {}, {}, variables, drops_reasoning=self.drops_reasoning)
        return Prompter(prompting, self.tokenizer, self.processor, plain=False)


def _request_of(read: ReadRow) -> Conversation | str:
    request, content = request_in(read.content), read.content
    if isinstance(request, Conversation) and request.messages:
        messages = [{key: value for key, value in own.items() if key != "weight"} for own in request.messages]
        return Conversation(messages, request.tools)
    is_all_reply = isinstance(content, MarkedText) and read.shape != "text" and not content.spans[0][0]
    if isinstance(request, Conversation) or is_all_reply or not request.strip():
        raise BadRow("the prompt is empty. Fill it in.")
    return request
