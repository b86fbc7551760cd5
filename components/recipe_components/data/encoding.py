"""From rows to tokens and labels."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from recipe_components.data.chat_masks import ChatMasks
from recipe_components.data.examples import (
    IGNORE_INDEX,
    MAX_ROW_CHARACTERS,
    BadRow,
    Example,
    MarkedText,
    Row,
    too_large,
)
from recipe_components.data.messages import Message
from recipe_components.data.shapes import Content, Conversation, ShapeReader
from recipe_components.data.tally import Tally
from recipe_engine import OptionError


class RowEncoder:
    """Each text is tokenized whole, as it is in use, and a token is a label if any of its characters is."""

    def __init__(
        self,
        tokenizer: Any,
        shapes: ShapeReader,
        train_on: str,
        max_length: int | None,
        on_long_row: str,
        template_variables: Mapping[str, Any],
        image_tokens: Iterable[int] = (),
    ) -> None:
        self.tokenizer = tokenizer
        self.image_tokens = set(image_tokens)
        self.shapes = shapes
        self.train_on = train_on
        self.max_length = max_length
        self.on_long_row = on_long_row
        self.template_variables = template_variables

    def content_key(self) -> Any:
        """Return all that the tokens depend on, besides the rows."""
        options: list[Any] = [
            self.shapes.columns,
            self.shapes.formats,
            self.train_on,
            self.max_length,
            self.on_long_row,
        ]
        options.append(sorted(self.image_tokens))
        if not getattr(self.tokenizer, "is_fast", False):
            return options, self._vocabulary_size
        self.tokenizer("")  # A call resets the truncation and padding that the tokenizer stores with its rules.
        rules = [
            self.tokenizer.backend_tokenizer.to_str(),
            self.tokenizer.special_tokens_map,
            self.tokenizer.chat_template,
        ]
        return options, rules, self.template_variables

    def encode(self, rows: Sequence[Row]) -> tuple[list[Example | None], Tally]:
        """Return each row's example, or None where the tally says why there is none."""
        tally = Tally()
        tally.count("rows", len(rows))
        examples: list[Example | None] = []
        for row in rows:
            try:
                examples.append(self._fit(self._encode(row, tally), row, tally))
            except BadRow as error:
                examples.append(None)
                tally.note_bad(row, str(error))
        return examples, tally

    def _encode(self, row: Row, tally: Tally) -> Example:
        if isinstance(row.value, BadRow):
            raise row.value
        content, shape, unused = self._read(row)
        if isinstance(content, Conversation):
            example = self._encode_conversation(content, row, tally)
        elif isinstance(content, MarkedText):
            example = self._encode_text(content)
        else:
            example = self._checked_tokens(content)
        if not self._has_images() and not self.image_tokens.isdisjoint(example["input_ids"]):
            raise BadRow("the row has the model's token for an image, and no image. Remove it, or add the image.")
        if self.train_on == "everything":
            example["labels"] = list(example["input_ids"])
        example["labels"][:1] = [IGNORE_INDEX]  # Nothing comes before the first token to predict it from.
        tally.shapes[shape] = tally.shapes.get(shape, 0) + 1
        tally.unused_fields += unused
        return example

    def _has_images(self) -> bool:
        return False

    def _read(self, row: Row) -> tuple[Content, str, list[str]]:
        return self.shapes.read(row.value)

    def _encode_conversation(self, conversation: Conversation, row: Row, tally: Tally) -> Example:
        messages = [{key: value for key, value in turn.items() if key != "weight"} for turn in conversation.messages]
        labelled = self._labelled_messages(conversation.messages)
        try:
            marked = self._masks.mark(messages, labelled, conversation.tools)
        except BadRow as error:
            if not any("tool_calls" in message for message in messages):
                raise
            try:  # Most templates want a call's arguments as an object, but some want JSON text.
                marked = self._masks.mark(list(map(_with_text_arguments, messages)), labelled, conversation.tools)
            except BadRow:
                raise error from None
        if any(self._masks.control_token.search(message["content"]) for message in messages):
            tally.note("control token", row)
        if str(messages[labelled[-1]].get("reasoning_content", "")).strip() not in marked.text:
            tally.note("reasoning", row)
        example = self._tokenize(marked)
        last_taught = next((label for label in reversed(example["labels"]) if label != IGNORE_INDEX), None)
        if last_taught is not None and last_taught not in tally.stop_tokens:
            tally.stop_tokens.append(last_taught)
        return example

    def _labelled_messages(self, messages: list[Message]) -> list[int]:
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if not replies:
            last = f'the last message is from "{messages[-1]["role"]}"' if messages else "there are no messages"
            raise BadRow(f"{last}, so there is nothing to learn. Add the reply.")
        labelled = [index for index in replies if messages[index]["weight"]]
        if not labelled:
            raise BadRow("every reply has weight 0, so there is nothing to learn.")
        labelled = labelled if self.train_on == "replies" else labelled[-1:]
        for index in labelled:
            if not messages[index]["content"].strip() and "tool_calls" not in messages[index]:
                raise BadRow(f"message {index + 1} is an empty reply. Fill it in, or give it weight 0.")
        return labelled

    def _encode_text(self, marked: MarkedText) -> Example:
        """Outside a template, text starts as the tokenizer starts it and ends with the end token."""
        example = self._tokenize(marked)
        input_ids, labels, end = example["input_ids"], example["labels"], self.tokenizer.eos_token_id
        opening = [] if input_ids[: len(self._opening)] == self._opening else self._opening
        closing = [] if end is None or input_ids[-1:] == [end] else [end]
        return {"input_ids": opening + input_ids + closing, "labels": [IGNORE_INDEX] * len(opening) + labels + closing}

    def _tokenize(self, marked: MarkedText) -> Example:
        return self._tokens_and_offsets(marked)[0]

    def _tokens_and_offsets(self, marked: MarkedText) -> tuple[Example, list[tuple[int, int]]]:
        if len(marked.text) > MAX_ROW_CHARACTERS:
            raise too_large()
        try:
            marked.text.encode()
        except UnicodeEncodeError as error:
            raise BadRow(f"the text has half a character, {marked.text[error.start]!a}. Mend or remove it.") from error
        encoded = self._fast_tokenizer(
            marked.text,
            add_special_tokens=False,
            split_special_tokens=False,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        input_ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        labels = [IGNORE_INDEX] * len(input_ids)
        for start, end in marked.spans:
            first = bisect_right(offsets, start, key=lambda offset: offset[1])
            last = len(offsets) if end == len(marked.text) else bisect_left(offsets, end, key=lambda offset: offset[0])
            labels[first:last] = input_ids[first:last]
        return {"input_ids": input_ids, "labels": labels}, offsets

    def _checked_tokens(self, example: Example) -> Example:
        if strays := [token for token in example["input_ids"] if not 0 <= token < self._vocabulary_size]:
            raise BadRow(f"{strays[0]} is not a token of this tokenizer. Tokenize the data with the model's own.")
        return example

    def _fit(self, example: Example, row: Row, tally: Tally) -> Example | None:
        length = len(example["input_ids"])
        if example["labels"].count(IGNORE_INDEX) >= length:
            raise BadRow("no token after the first is taught, so there is nothing to learn.")
        if self.max_length and length > self.max_length:
            if self.on_long_row == "refuse":
                tally.count("refused")
                remedy = "Raise it, or set on_long_row to truncate or drop."
                raise BadRow(f"the row has {length:,} tokens, over the max_length of {self.max_length:,}. {remedy}")
            if self.on_long_row == "drop":
                tally.note("too long", row)
                return None
            length = self._cut_place(self.max_length)
            example = {"input_ids": example["input_ids"][:length], "labels": example["labels"][:length]}
            is_empty = example["labels"].count(IGNORE_INDEX) == length
            tally.note("nothing left" if is_empty else "truncated", row)
            if is_empty:
                return None
        tally.count("examples")
        tally.count("tokens", length)
        tally.count("taught", length - example["labels"].count(IGNORE_INDEX))
        return example

    def _cut_place(self, max_length: int) -> int:
        return max_length

    @cached_property
    def _vocabulary_size(self) -> int:
        return 2**31 if self.tokenizer is None else len(self.tokenizer)

    @cached_property
    def _fast_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise OptionError("", "needs a tokenizer, and the model has none. Name one in `tokenizer`.")
        if not getattr(self.tokenizer, "is_fast", False):
            raise OptionError("", "needs a tokenizer that reports offsets. Use a fast one, or rows with input_ids.")
        return self.tokenizer

    @cached_property
    def _masks(self) -> ChatMasks:
        self._require_template()
        return ChatMasks(self.tokenizer, self.template_variables)

    def _require_template(self) -> None:
        if not self._fast_tokenizer.chat_template:
            raise OptionError(
                "",
                "has conversations, but the tokenizer has no chat template, as is usual for a base model. Set "
                "tokenizer.chat_template to `plain` or a Jinja file, or use rows with a prompt and a completion.",
            )

    @cached_property
    def _opening(self) -> list[int]:
        bare, dressed = (self.tokenizer.encode("a", add_special_tokens=added) for added in (False, True))
        return dressed[: dressed.index(bare[0])]


def _with_text_arguments(message: Message) -> Message:
    def convert(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return message | {"tool_calls": list(map(convert, message["tool_calls"]))} if "tool_calls" in message else message
