"""From rows with images to tokens and labels."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from recipe_components.data.chat_masks import ChatMasks
from recipe_components.data.encoding import RowEncoder
from recipe_components.data.examples import IGNORE_INDEX, BadRow, Example, MarkedText, Row
from recipe_components.data.file_rows import hash_file
from recipe_components.data.image_files import ImageFiles
from recipe_components.data.image_rows import MARK, edited, part
from recipe_components.data.shapes import Content
from recipe_components.data.tally import Tally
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
        # Of the row that is being encoded.
        self.paths: list[Path] = []
        self.runs: list[_Run] = []
        self.text = ""

    def content_key(self) -> Any:
        own = self.processor.to_json_string(), self.processor.image_processor.to_json_string(), self.files, self.fields
        return super().content_key(), own

    def _read(self, row: Row) -> tuple[Content, str, list[str]]:
        parted = part(row.value, self.fields, self.shapes.sources)
        content, shape, unused = self.shapes.read(parted.row)
        content, images = parted.placed(content)
        self.paths, self.runs = [self.files.locate(image, self.folders[row.file]) for image in images], []
        if isinstance(content, MarkedText) and images:
            # Its first and last tokens as text, so that the processor counts them too.
            places = [(*found.span(), self._image_text) for found in re.finditer(MARK, content.text)]
            content = edited(content, [(0, 0, self.tokenizer.decode(self._opening)), *places])
            text = content.text + (self.tokenizer.eos_token or "")
            content = MarkedText(text, [*content.spans, (len(content.text), len(text))])
        return content, shape, unused

    def _encode(self, row: Row, tally: Tally) -> Example:
        example = super()._encode(row, tally)
        for run in self.runs:
            example["labels"][run.start : run.stop] = [IGNORE_INDEX] * (run.stop - run.start)
        return example

    def _tokenize(self, marked: MarkedText) -> Example:
        if (count := marked.text.count(self.token)) != len(self.paths):
            cause = "its text holds that token itself" if count > len(self.paths) else "the chat template drops some"
            raise BadRow(f"the row has {len(self.paths)} images, and {self.token} {count} times, because {cause}.")
        if not self.paths:
            return super()._tokenize(marked)
        images, self.text = [self.files.read(path) for path in self.paths], marked.text
        inputs = processed(self.processor, marked.text, images, return_text_replacement_offsets=True)
        found = inputs.get("text_replacement_offsets", [[]])[0]
        marked = edited(marked, [(*item["span"], item["replacement"]) for item in found])
        example, offsets = self._tokens_and_offsets(marked)
        if example["input_ids"] != inputs["input_ids"][0].tolist() or "cross_attention_mask" in inputs:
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
        return example

    def _has_images(self) -> bool:
        return bool(self.paths)

    def _cut_place(self, max_length: int) -> int:
        return next((run.start for run in self.runs if run.start < max_length < run.stop), max_length)

    def _fit(self, example: Example, row: Row, tally: Tally) -> Example | None:
        if not (fitted := super()._fit(example, row, tally)):
            return None
        kept = self.paths[: sum(run.stop <= len(fitted["input_ids"]) for run in self.runs)]
        text = self.text[: self.runs[len(kept)].in_text] if len(kept) < len(self.runs) else self.text
        tally.count("images", len(kept))
        fitted["note"] = {
            "text": text * bool(kept),
            "images": list(map(str, kept)),
            "hashes": list(map(hash_file, kept)),
        }
        return fitted

    @cached_property
    def _masks(self) -> ChatMasks:
        self._require_template()
        return _MasksWithImages(self.tokenizer, self.template_variables, None if self._in_template else self.token)

    @cached_property
    def _in_template(self) -> str | None:
        """What the chat template writes for an image, if it knows of them."""
        parts = [{"type": "text", "text": _LEFT}, {"type": "image"}, {"type": "text", "text": _RIGHT}]
        try:
            text = self.tokenizer.apply_chat_template([{"role": "user", "content": parts}], tokenize=False)
        except Exception:  # A template may raise anything.
            return None
        between = text.partition(_LEFT)[2].partition(_RIGHT)[0].strip()
        return None if self.token not in text else between if self.token in between else self.token

    @property
    def _image_text(self) -> str:
        return self._in_template or self.token


class _MasksWithImages(ChatMasks):
    def __init__(self, tokenizer: Any, variables: Any, as_text: str | None) -> None:
        self.as_text = as_text
        super().__init__(tokenizer, variables)

    def _content(self, text: str) -> Any:
        if MARK not in text or self.as_text:
            return super()._content(text.replace(MARK, self.as_text or ""))
        pieces = filter(None, re.split(f"({MARK})", text))
        return [{"type": "image"} if piece == MARK else {"type": "text", "text": piece} for piece in pieces]


def processed(processor: Any, text: str, images: list[Any], **options: Any) -> Any:
    try:
        return processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt", **options)
    except ValueError as error:
        raise BadRow(f"the processor refuses the row: {first_line(error)}.") from error
