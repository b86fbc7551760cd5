"""From rows with images to tokens and labels."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from recipe_components.data.chat.template import ChatTemplate
from recipe_components.data.encoding import RowEncoder
from recipe_components.data.examples import IGNORE_INDEX, BadRow, Example, ImageInputs, MarkedText, Row
from recipe_components.data.image_files import ImageFiles
from recipe_components.data.image_rows import MARK, Parted, edited, part
from recipe_components.data.messages import Message
from recipe_components.data.shapes import ReadRow
from recipe_components.data.tokenizing import labels_of
from recipe_engine import OptionError
from recipe_engine.errors import first_line

_LEFT, _RIGHT = "\ue003", "\ue004"


class _Run(NamedTuple):
    """An image's tokens, and where it starts in the text that the processor is given."""

    start: int
    stop: int
    in_text: int


class ImageRowEncoder(RowEncoder):
    """Each example gets a note of its text and its images, from which the processor makes its pixels when it is used.

    Args:
        folders: For each data file, where its paths start.
    """

    def __init__(
        self, plain: RowEncoder, processor: Any, files: ImageFiles, folders: Sequence[Path], fields: Sequence[str]
    ) -> None:
        vars(self).update(vars(plain), tokenizer=processor.tokenizer)
        self.processor, self.files, self.folders, self.fields = processor, files, folders, fields
        self.token = str(processor.image_token)
        # Of the row that is being encoded, and then of one of its examples.
        self.row_paths: list[Path] = []
        self.paths: list[Path] = []
        self.runs: list[_Run] = []
        self.text = ""
        self.inputs: Any = None

    def content_key(self) -> Any:
        own = self.processor.to_json_string(), self.processor.image_processor.to_json_string(), self.files, self.fields
        return super().content_key(), own

    def _parted(self, row: Row) -> tuple[Parted, Any]:
        """Take a row's images out of it, and say where their paths start."""
        return part(row.value, self.fields, self.shapes.sources), self.folders[row.file]

    def _read(self, row: Row) -> ReadRow:
        parted, folder = self._parted(row)
        read = self.shapes.read(parted.row)
        content, images = parted.placed(read.content)
        self.row_paths = [self.files.locate(image, folder) for image in images]
        self.paths, self.runs = self.row_paths, []
        if isinstance(content, MarkedText) and images:
            # Its first and last tokens as text, so that the processor counts them too.
            places = [(*found.span(), self._image_text) for found in re.finditer(MARK, content.text)]
            content = edited(content, [(0, 0, self.tokenizer.decode(self._text_tokenizer.opening)), *places])
            text = content.text + (self.tokenizer.eos_token or "")
            content = MarkedText(text, [*content.spans, (len(content.text), len(text))])
        return read._replace(content=content)

    def _replies(self, marked: MarkedText, header: str, messages: list[Message], events: set[str]) -> list[Example]:
        self.paths, self.runs = self.row_paths[: sum(message["content"].count(MARK) for message in messages)], []
        if not self.paths and self.token not in marked.text:
            return super()._replies(marked, header, messages, events)
        # The processor makes the tokens of the whole text again when the example is used, so nothing can be kept apart.
        if self._text_tokenizer.joins_a_prompt(marked, header):
            events.add("joined")
        return [self._tokenize(marked, None)]

    def _tokenize(self, marked: MarkedText, enough: int | None) -> Example:
        if (count := marked.text.count(self.token)) != len(self.paths):
            cause = "its text holds that token itself" if count > len(self.paths) else "the chat template drops some"
            raise BadRow(f"the row has {len(self.paths)} images, and {self.token} {count} times, because {cause}.")
        if not self.paths:
            return super()._tokenize(marked, enough)
        self.text = marked.text
        found, self.inputs = self._replacements(marked.text)
        marked = edited(marked, [(*item["span"], item["replacement"]) for item in found])
        input_ids, offsets = self._text_tokenizer.with_offsets(marked.text)
        if self.inputs and (input_ids != self.inputs["input_ids"][0].tolist() or "cross_attention_mask" in self.inputs):
            name = type(self.processor).__name__
            raise OptionError("", f"cannot use {name}, which does more than put an image's tokens in its place.")
        before, _, after = self._image_text.partition(self.token)
        for item in found:
            start, stop = item["new_span"]
            margin = len(before) * marked.text.endswith(before, 0, start)
            stop += len(after) * marked.text.startswith(after, stop)
            first = bisect_right(offsets, start - margin, key=lambda offset: offset[1])
            if self.runs and self.runs[-1].stop > first:  # The white space between two images may be one token.
                self.runs[-1] = self.runs[-1]._replace(stop=first)
            self.runs.append(
                _Run(first, bisect_left(offsets, stop, key=lambda offset: offset[0]), item["span"][0] - margin)
            )
        return {"input_ids": input_ids, "labels": labels_of(input_ids, offsets, marked)}

    def _replacements(self, text: str) -> tuple[list[dict[str, Any]], Any]:
        """Return the text that takes the place of each image's token, and all that the processor has made."""
        images = [self.files.read(path) for path in self.paths]
        inputs = processed(self.processor, text, images, return_text_replacement_offsets=True)
        return inputs.get("text_replacement_offsets", [[]])[0], inputs

    def _has_images(self) -> bool:
        return bool(self.paths)

    def _image_hashes(self) -> list[str]:
        return [self.files.describe(path)[1] for path in self.row_paths]

    def _fit(self, example: Example, events: set[str]) -> Example | None:
        for run in self.runs:
            example["labels"][run.start : run.stop] = [IGNORE_INDEX] * (run.stop - run.start)
        most = self.limits.max_length
        cut_place = next((run.start for run in self.runs if most and run.start < most < run.stop), most)
        if not (fitted := self.limits.fitted(example, events, cut_place)):
            return None
        kept = self.paths[: sum(run.stop <= len(fitted["input_ids"]) for run in self.runs)]
        text = self.text[: self.runs[len(kept)].in_text] if len(kept) < len(self.runs) else self.text
        described = [self.files.describe(path) for path in kept]
        fitted["note"] = {
            "text": text if kept else "",
            "images": [place for place, _ in described],
            "hashes": [digest for _, digest in described],
        }
        return fitted

    def _template(self) -> ChatTemplate:
        return TemplateWithImages(self.tokenizer, self.template_variables, self.token)

    @cached_property
    def _image_text(self) -> str:
        return image_in_template(self.tokenizer, self.token) or self.token


class TemplateWithImages(ChatTemplate):
    """Gives the template an image for each MARK in a text, or the image's token if it knows of no images."""

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any], image_token: str) -> None:
        self.as_text = None if image_in_template(tokenizer, image_token) else image_token
        super().__init__(tokenizer, variables)

    def _content(self, text: str) -> Any:
        if MARK not in text or self.as_text:
            return super()._content(text.replace(MARK, self.as_text or ""))
        pieces = filter(None, re.split(f"({MARK})", text))
        return [{"type": "image"} if piece == MARK else {"type": "text", "text": piece} for piece in pieces]


def image_in_template(tokenizer: Any, image_token: str) -> str | None:
    """Return what the chat template writes for an image, if it knows of them."""
    parts = [{"type": "text", "text": _LEFT}, {"type": "image"}, {"type": "text", "text": _RIGHT}]
    try:
        text = tokenizer.apply_chat_template([{"role": "user", "content": parts}], tokenize=False)
    except Exception:  # A template may raise anything.
        return None
    between = text.partition(_LEFT)[2].partition(_RIGHT)[0].strip()
    return None if image_token not in text else between if image_token in between else image_token


def model_inputs(inputs: Mapping[str, Any], input_ids: list[int], count: int) -> ImageInputs:
    """Sort what the processor has made of a text with `count` images, for the example that begins as that does."""
    shape, others = inputs["input_ids"].shape, inputs.keys() - {"input_ids", "attention_mask"}
    tensors = {name: item for name, item in inputs.items() if name in others and hasattr(item, "shape")}
    per_token = {name: item[0, : len(input_ids)] for name, item in tensors.items() if item.shape == shape}
    per_image = {name: item for name, item in tensors.items() if name not in per_token}
    return {"count": count, "per_token": per_token, "per_image": per_image}


def processed(processor: Any, text: str, images: list[Any], **options: Any) -> Any:
    try:
        return processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt", **options)
    except ValueError as error:
        raise BadRow(f"the processor refuses the row: {first_line(error)}.") from error
