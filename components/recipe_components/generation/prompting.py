"""From a conversation to the model's inputs, written as the run's data was."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from recipe_components.data.chat_masks import ChatMasks
from recipe_components.data.examples import BadRow
from recipe_components.data.image_encoding import processed
from recipe_components.data.image_files import ImageFiles
from recipe_components.data.pretraining_dataset import PretrainingDataset
from recipe_engine import Recipe
from recipe_engine.errors import first_line

Message = dict[str, str]

_PLACEHOLDER = "<image>"
# Above this, Pillow refuses an image itself.
_MOST_PIXELS = 178_000_000


class Prompter:
    """Raises `BadRow` for a prompt that the model cannot be given.

    Attributes:
        is_plain: Whether a prompt is text to continue, rather than a message to reply to.
    """

    def __init__(self, recipe: Recipe, tokenizer: Any, processor: Any, plain: bool) -> None:
        self.tokenizer, self.processor = tokenizer, processor
        datasets = recipe.specs["dataset"].family
        # A tokenizer may bring a template that pretraining has never shown the model.
        is_pretraining = all(spec.target is PretrainingDataset for spec in datasets if len(spec.family) == 1)
        self.is_plain = plain or is_pretraining or not tokenizer.chat_template
        variables = (spec.options.get("template_variables") for spec in datasets)
        self.variables: dict[str, Any] = next(filter(None, variables), {})
        self.wants_parts = not self.is_plain and ChatMasks(tokenizer, self.variables).wants_parts

    def inputs(self, messages: Sequence[Message], images: Sequence[Any] = ()) -> dict[str, Any]:
        """The images belong to the first request: where it says `<image>`, or else before it."""
        try:
            "".join(message["content"] for message in messages).encode()
        except UnicodeEncodeError as error:
            raise BadRow("the text is not valid Unicode. Give it as UTF-8.") from error
        text = self._text(messages, len(images))
        if self.processor and (count := text.count(str(self.processor.image_token))) != len(images):
            raise BadRow(f"the text has {count} places for images, and there are {len(images)}. Give one for each.")
        if images:
            inputs = dict(processed(self.processor, text, list(images)))
        else:
            inputs = {"input_ids": torch.tensor([self.tokenizer.encode(text, add_special_tokens=False, verbose=False)])}
        if not inputs["input_ids"].numel():
            raise BadRow("the text is empty, so there is nothing to continue. Give its first words.")
        return inputs

    def _text(self, messages: Sequence[Message], image_count: int) -> str:
        turns: list[dict[str, Any]] = [dict(message) for message in messages]
        request = next(turn for turn in turns if turn["role"] == "user")
        if not image_count:
            return self._rendered(turns)
        pieces = request["content"].split(_PLACEHOLDER)
        pieces = pieces if len(pieces) > 1 else [""] * image_count + pieces
        token = str(self.processor.image_token)
        if self._template_writes(token):
            parts = [part for text in pieces for part in ({"type": "image"}, {"type": "text", "text": text})]
            request["content"] = [part for part in parts[1:] if part.get("text") != ""]
        else:
            request["content"] = token.join(pieces)
        return self._rendered(turns)

    def _template_writes(self, image_token: str) -> bool:
        try:
            return not self.is_plain and image_token in self._rendered(
                [{"role": "user", "content": [{"type": "image"}]}]
            )
        except BadRow:
            return False

    def _rendered(self, turns: list[dict[str, Any]]) -> str:
        if self.is_plain:
            return self._with_opening(turns[-1]["content"])
        if self.wants_parts:
            turns = [
                turn | {"content": [{"type": "text", "text": turn["content"]}]}
                if type(turn["content"]) is str
                else turn
                for turn in turns
            ]
        try:
            return self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, **self.variables
            )
        except Exception as error:  # A template may raise anything.
            raise BadRow(f"the chat template refuses this conversation: {first_line(error)}.") from error

    def _with_opening(self, text: str) -> str:
        """Put before a text the tokens that the tokenizer starts one with, and not those that it ends one with."""
        bare, dressed = (self.tokenizer.encode("a", add_special_tokens=added) for added in (False, True))
        opening = self.tokenizer.decode(dressed[: dressed.index(bare[0])])
        return opening + text.removeprefix(opening)


def read_image(path: Path) -> Any:
    if not path.is_file():
        raise BadRow(f"the image {path} does not exist. Check the path.")
    return ImageFiles(Path(), False, _MOST_PIXELS).read(path.absolute())
