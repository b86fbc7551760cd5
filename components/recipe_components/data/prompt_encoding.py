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
from recipe_components.data.prompt_rows import PromptReader
from recipe_components.data.prompt_style import PromptStyle
from recipe_components.data.prompter import Prompter
from recipe_components.data.prompting import Prompting
from recipe_components.data.shapes import Conversation, ReadRow
from recipe_components.data.tally import Tally
from recipe_engine.rng import derive_seed

_ANY_REPLY = {"role": "assistant", "content": "?"}


def key_of(row: Any) -> int:
    """Hash a row's fields, whatever their order."""
    return derive_seed(json.dumps(row, sort_keys=True, default=str))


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
        request, shape, _ = self.shapes.read_request(row.value)
        parted = part(row.value, [name for name in IMAGE_FIELDS[:-1] if name not in self.shapes.sources], ())
        if parted.listed or parted.named:
            raise BadRow("the row has images, and replies are sampled for text alone. Remove the row.")
        events, examples = set[str](), list[Example]()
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
        content = request if isinstance(request, Conversation) else MarkedText(request, [])
        tally.note_row(row, ReadRow(content, shape.name, [], []), encoded, events)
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
