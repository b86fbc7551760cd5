"""From rows to tokens and labels."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from recipe_components.data.chat.checks import has_words
from recipe_components.data.chat.renderer import Rendered, Renderer
from recipe_components.data.chat.template import ChatTemplate
from recipe_components.data.examples import IGNORE_INDEX, BadRow, EncodedRow, Example, MarkedText, Row
from recipe_components.data.lengths import LengthLimits, TooLong, pieces_of
from recipe_components.data.messages import Message, Tools
from recipe_components.data.prompt_digests import digests_in
from recipe_components.data.reply_marks import unknown_parts
from recipe_components.data.shapes import Conversation, ReadRow, ShapeReader
from recipe_components.data.tally import Tally
from recipe_components.data.tokenizing import TextTokenizer
from recipe_components.data.typed_text import as_prompt_and_completion
from recipe_engine import OptionError


class RowEncoder:
    def __init__(
        self,
        tokenizer: Any,
        shapes: ShapeReader,
        train_on: str,
        limits: LengthLimits,
        template_variables: Mapping[str, Any],
        drops_reasoning: bool,
        image_tokens: Iterable[int] = (),
    ) -> None:
        self.tokenizer = tokenizer
        self.image_tokens = set(image_tokens)
        self.shapes = shapes
        self.train_on = train_on
        self.limits = limits
        self.template_variables = template_variables
        self.drops_reasoning = drops_reasoning

    def content_key(self) -> Any:
        """Return all that the tokens depend on, besides the rows."""
        options: list[Any] = [self.shapes.columns, self.shapes.formats, self.train_on, self.drops_reasoning]
        options += [self.limits, self.limits.piece_length, sorted(self.image_tokens)]
        if not getattr(self.tokenizer, "is_fast", False):
            return options, self._vocabulary_size
        self.tokenizer("")  # A call resets the truncation and padding that the tokenizer stores with its rules.
        rules = [
            self.tokenizer.backend_tokenizer.to_str(),
            self.tokenizer.special_tokens_map,
            self.tokenizer.chat_template,
        ]
        return options, rules, self.template_variables

    def encode(self, rows: Sequence[Row]) -> tuple[list[EncodedRow], Tally]:
        """Return each row's examples. Where it has none, the tally says why."""
        tally = Tally()
        tally.count("rows", len(rows))
        encoded = []
        for row in rows:
            try:
                encoded.append(self._encode(row, tally))
            except BadRow as error:
                encoded.append(EncodedRow([], False))
                tally.note_bad(row, str(error))
                tally.count("refused", isinstance(error, TooLong))
        return encoded, tally

    def _encode(self, row: Row, tally: Tally) -> EncodedRow:
        if isinstance(row.value, BadRow):
            raise row.value
        read, events = self._read(row), set[str]()
        content = read.content
        if isinstance(content, Conversation):
            found = self._conversation(content, events, tally)
        elif isinstance(content, MarkedText):
            found = self._plain_text(content, events)
        else:
            found = iter([self._checked_tokens(content)])
        examples = [kept for example in found if (kept := self._finished(example, events))]
        asked = content
        if self._as_prompts and not self._has_images():
            with suppress(BadRow):
                asked = self._as_prompts.read(row.value).content
        digests = digests_in(asked, self._image_hashes()) if examples else []
        encoded = EncodedRow(examples, isinstance(content, Conversation), digests)
        tally.note_row(row, read, encoded, events)
        return encoded

    def _finished(self, example: Example, events: set[str]) -> Example | None:
        if not self._has_images() and not self.image_tokens.isdisjoint(example["input_ids"]):
            raise BadRow("the row has the model's token for an image, and no image. Remove it, or add the image.")
        if self.train_on == "everything":
            example["labels"] = list(example["input_ids"])
        example["labels"][:1] = [IGNORE_INDEX]  # Nothing comes before the first token to predict it from.
        return self._fit(example, events)

    def _fit(self, example: Example, events: set[str]) -> Example | None:
        return self.limits.fitted(example, events, self.limits.max_length)

    def _has_images(self) -> bool:
        return False

    def _image_hashes(self) -> list[str]:
        return []

    def _read(self, row: Row) -> ReadRow:
        return self.shapes.read(row.value)

    def _conversation(self, conversation: Conversation, events: set[str], tally: Tally) -> Iterator[Example]:
        messages = [{key: value for key, value in turn.items() if key != "weight"} for turn in conversation.messages]
        labelled = self._labelled_messages(conversation.messages)
        rendered = self._rendered(messages, labelled, conversation.tools, events)
        unknown = (name for at in labelled for name in unknown_parts(messages[at]))
        if unread := [name for name in unknown if name not in self._renderer.template.source]:
            tally.unknown_parts += unread
            events.add("unknown part")
        if any(self._renderer.reasoning.is_left_open(messages[at]) for at in labelled):
            events.add("reasoning open")
        events |= set(self._events_of(messages, rendered))
        if conversation.tools and self._renderer.template.lacks_only_tools:
            events.add("no tools")
        if rendered.switch:
            tally.switch = rendered.switch
        for marked, count in zip(rendered.texts, rendered.message_counts, strict=True):
            yield from self._replies(marked, rendered.header, messages[:count], events)
        stops = {self.tokenizer.convert_tokens_to_ids(turn.stop) for turn in rendered.turns}
        tally.stop_tokens = sorted({*tally.stop_tokens, *stops})

    def _rendered(self, messages: list[Message], labelled: list[int], tools: Tools, events: set[str]) -> Rendered:
        try:
            rendered = self._renderer.render(messages, labelled, tools)
        except BadRow:
            first_request = next((at for at, message in enumerate(messages) if message["role"] == "user"), 0)
            if not labelled[0] < first_request < labelled[-1]:
                raise
            rendered = self._renderer.render(messages, [at for at in labelled if at > first_request], tools)
            events.add("greeting")
        if self.train_on == "everything" and rendered.message_counts[-1] < len(messages):
            return rendered._replace(texts=[self._renderer.whole(messages, tools)], message_counts=[len(messages)])
        return rendered

    def _events_of(self, messages: list[Message], rendered: Rendered) -> Iterator[str]:
        reasoning, template = self._renderer.reasoning, self._renderer.template
        words = [reasoning.words_of(own) if own["role"] == "assistant" else ("", own["content"]) for own in messages]
        if any(template.control_token.search(text) for own in words for text in own):
            yield "control token"
        if rendered.switch:
            yield "switched"
        if template.missing_header:
            yield "no header"
        if self.drops_reasoning:
            if any(own[0] for own in words):
                yield "reasoning dropped"
            return
        if any(turn.adds_reasoning for turn in rendered.turns):
            yield "reasoning added"
        if self.train_on == "everything" and not all(has_words(rendered.texts[-1].text, own[0]) for own in words):
            yield "reasoning lost"

    def _replies(self, marked: MarkedText, header: str, messages: list[Message], events: set[str]) -> list[Example]:
        return self._text_tokenizer.replies(marked, header, self.limits.enough)

    def _labelled_messages(self, messages: list[Message]) -> list[int]:
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if not replies:
            last = f'the last message is from "{messages[-1]["role"]}"' if messages else "there are no messages"
            raise BadRow(f"{last}, so there is nothing to learn. Add the reply.")
        labelled = [index for index in replies if messages[index]["weight"]]
        if not labelled:
            raise BadRow("every reply has weight 0 or is marked off in another way, so there is nothing to learn.")
        labelled = labelled if self.train_on == "replies" else labelled[-1:]
        for index in labelled:
            reply = self._renderer.reasoning.without(messages[index]) if self.drops_reasoning else messages[index]
            if not reply["content"].strip() and "tool_calls" not in reply:
                raise BadRow(f"message {index + 1} is an empty reply. Fill it in, or give it weight 0.")
        return labelled

    def _plain_text(self, marked: MarkedText, events: set[str]) -> Iterator[Example]:
        """Outside a template, text starts as the tokenizer starts it and ends with the end token."""
        is_all_labels = marked.spans == [(0, len(marked.text))] and not self._has_images()
        piece_length = self.limits.piece_length if is_all_labels else None
        example = self._tokenize(marked, None if piece_length else self.limits.enough)
        input_ids, labels, end = example["input_ids"], example["labels"], self.tokenizer.eos_token_id
        opening = self._text_tokenizer.opening
        if input_ids[: len(opening)] != opening:
            input_ids[:0], labels[:0] = opening, [IGNORE_INDEX] * len(opening)
        if end is not None and input_ids[-1:] != [end]:
            input_ids.append(end)
            labels.append(end)
        if piece_length and len(input_ids) > piece_length:
            events.add("cut up")
            return pieces_of(input_ids, opening, piece_length)
        return iter([example])

    def _tokenize(self, marked: MarkedText, enough: int | None) -> Example:
        return self._text_tokenizer.labelled(marked, enough)

    def _checked_tokens(self, example: Example) -> Example:
        if strays := [token for token in example["input_ids"] if not 0 <= token < self._vocabulary_size]:
            raise BadRow(f"{strays[0]} is not a token of this tokenizer. Tokenize the data with the model's own.")
        return example

    @cached_property
    def _as_prompts(self) -> ShapeReader | None:
        """Text that a `format` makes of several fields has a prompt, though all of it is trained on."""
        return as_prompt_and_completion(self.shapes)

    @cached_property
    def _vocabulary_size(self) -> int:
        return 2**31 if self.tokenizer is None else len(self.tokenizer)

    @cached_property
    def _text_tokenizer(self) -> TextTokenizer:
        if self.tokenizer is None:
            raise OptionError("", "needs a tokenizer, and the model has none. Name one in `tokenizer`.")
        if not getattr(self.tokenizer, "is_fast", False):
            raise OptionError("", "needs a tokenizer that reports offsets. Use a fast one, or rows with input_ids.")
        return TextTokenizer(self.tokenizer)

    @cached_property
    def _renderer(self) -> Renderer:
        if not self._text_tokenizer.tokenizer.chat_template:
            raise OptionError(
                "",
                "has conversations, but the tokenizer has no chat template, as is usual for a base model. Set "
                "tokenizer.chat_template to `plain` or a Jinja file, or use rows with a prompt and a completion.",
            )
        return Renderer(self._template(), self.drops_reasoning)

    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.template_variables)
