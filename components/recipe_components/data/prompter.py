"""From a typed text or a row to the model's inputs, by the same way that the run's data took."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from recipe_components.data.chat.parsing import ParsedReply, ReplyParser
from recipe_components.data.chat.renderer import Renderer
from recipe_components.data.chat.template import ChatTemplate
from recipe_components.data.examples import BadRow
from recipe_components.data.image_encoding import TemplateWithImages, image_in_template, processed
from recipe_components.data.image_rows import MARK
from recipe_components.data.messages import Message, Tools
from recipe_components.data.prompting import Prompting
from recipe_components.data.shapes import Conversation
from recipe_components.data.tokenizing import TextTokenizer
from recipe_components.data.typed_text import TypedText
from recipe_engine.errors import some

log = logging.getLogger(__name__)

_PLACEHOLDER = "<image>"


class Prompt(NamedTuple):
    text: str
    inputs: dict[str, Any]


class Prompter:
    """Raises `BadRow` for a prompt that the model cannot be given.

    Args:
        plain: Continue each text just as it is given.

    Attributes:
        is_plain: Whether a prompt is text to continue, rather than a message to reply to.
    """

    def __init__(self, prompting: Prompting, tokenizer: Any, processor: Any, plain: bool) -> None:
        self.prompting, self.style = prompting, prompting.style
        self.tokenizer, self.processor, self.as_given = tokenizer, processor, plain
        self.shapes = prompting.reader()
        self.is_plain = plain or prompting.is_plain(tokenizer)
        self._has_warned_of_tools = False

    def read(
        self, given: str | Mapping[str, Any], system: str | None = None, tools: Tools = None
    ) -> Conversation | str:
        """Read a typed text, or a row like the data's, with or without its reply.

        Args:
            system: In place of the data's system message. If it is empty, there is none.
            tools: In place of any that the row has.
        """
        if not isinstance(given, str):
            read = self.shapes.read_prompt(dict(given), self.is_plain)
        elif self.as_given or not given.strip():
            read = given if self.is_plain else Conversation([{"role": "user", "content": given}], None)
        else:
            read = self._typed.read(given)
        return self.completed(read, system, tools)

    def completed(self, read: Conversation | str, system: str | None, tools: Tools) -> Conversation | str:
        """Give a row's prompt its system message and its tools."""
        if isinstance(read, str) != self.is_plain:
            kinds = ("a conversation", "plain text")
            raise BadRow(f"the row is {kinds[not self.is_plain]}, and this model is given {kinds[self.is_plain]}.")
        if isinstance(read, str):
            return read
        messages = [{key: value for key, value in own.items() if key != "weight"} for own in read.messages]
        own = messages.pop(0)["content"] if messages and messages[0]["role"] == "system" else self.style.system
        system = own if system is None else system
        if self.style.has_tools and not (tools or read.tools or self._has_warned_of_tools):
            self._has_warned_of_tools = True
            log.warning("Every conversation of the data offered tools, and this prompt offers none. Name their file.")
        return Conversation(
            [{"role": "system", "content": system}, *messages] if system else messages, tools or read.tools
        )

    def prompt(self, request: Conversation | str, images: Sequence[Any] = ()) -> Prompt:
        """The images belong to the first request: where it says `<image>`, or else before it."""
        text = self._continued(request, len(images)) if isinstance(request, str) else self._asked(request, len(images))
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRow("the text is not valid Unicode. Give it as UTF-8.") from error
        if self.processor and (count := text.count(str(self.processor.image_token))) != len(images):
            raise BadRow(f"the text has {count} places for images, and there are {len(images)}. Give one for each.")
        inputs = dict(processed(self.processor, text, list(images))) if images else {"input_ids": self._tokens(text)}
        if not inputs["input_ids"].numel():
            raise BadRow("the text is empty, so there is nothing to continue. Give its first words.")
        return Prompt(text, inputs)

    def parse(self, reply: str, prompt: Prompt) -> ParsedReply:
        return self._parser.parse(reply, prompt.text, self.style.has_reasoning_apart)

    def without_reasoning(self, reply: Message) -> str:
        return self._parser.reasoning.words_of(reply).text

    @property
    def shown_tokens(self) -> set[int]:
        """The control tokens without which a call or reasoning could not be told from a reply's text."""
        return set() if self.is_plain else set(self.tokenizer.convert_tokens_to_ids(list(self._parser.control_tokens)))

    def _asked(self, conversation: Conversation, image_count: int) -> str:
        messages: list[Message] = [dict(message) for message in conversation.messages]
        are_placed = any(MARK in message["content"] for message in messages)
        if not are_placed and (request := next((message for message in messages if message["role"] == "user"), None)):
            request["content"] = _with_marks(request["content"], image_count)
        return self._renderer.prompt(messages, conversation.tools)

    def _continued(self, text: str, image_count: int) -> str:
        if image_count:
            token = str(self.processor.image_token)
            text = _with_marks(text, image_count).replace(MARK, image_in_template(self.tokenizer, token) or token)
        if self.style.is_plain and not self.as_given and text.endswith(" "):
            # In training, a space at the prompt's end was part of the completion's first token.
            alone, followed = (self._tokens(own)[0].tolist() for own in (text, f"{text}a"))
            text = text if followed[: len(alone)] == alone else text[:-1]
        opening = self.tokenizer.decode(TextTokenizer(self.tokenizer).opening)
        return opening + text.removeprefix(opening)

    def _tokens(self, text: str) -> torch.Tensor:
        options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
        return torch.tensor([self.tokenizer.encode(text, **options)])

    @cached_property
    def _typed(self) -> TypedText:
        typed = TypedText(self.shapes, self.style.shape, self.is_plain)
        if not self.prompting.has_one_format:
            log.warning("The data sets differ in their `format`, so none is applied to the prompt. Write it out.")
        elif typed.unfilled:
            log.warning(
                f"The data's `format` needs {some(typed.unfilled)}, which a text alone does not give, so the prompt is "
                "not as in training. Give a row with those fields instead."
            )
        return typed

    @cached_property
    def _renderer(self) -> Renderer:
        variables = self.prompting.variables
        if self.processor:
            template: ChatTemplate = TemplateWithImages(self.tokenizer, variables, str(self.processor.image_token))
        else:
            template = ChatTemplate(self.tokenizer, variables)
        return Renderer(template, self.prompting.drops_reasoning)

    @cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser(Renderer(self._renderer.template))


def _with_marks(text: str, image_count: int) -> str:
    if not image_count or MARK in text:
        return text
    return text.replace(_PLACEHOLDER, MARK) if _PLACEHOLDER in text else MARK * image_count + text
