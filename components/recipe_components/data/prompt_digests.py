"""Short hashes of a row's prompts, by which a validation prompt is found in the training data."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from recipe_components.data.examples import IGNORE_INDEX, MarkedText
from recipe_components.data.image_rows import MARK
from recipe_components.data.shapes import Content, Conversation

DTYPE = np.dtype("<u8")


class PromptDigests(NamedTuple):
    """Those of a data set: one for every reply, and one for the last reply of each row."""

    every: np.ndarray
    last: np.ndarray


def digest_of(texts: Iterable[str], images: Sequence[str] = ()) -> int:
    """Hash texts whatever their letter case and spacing, with the hashes of their images."""
    return xxhash.xxh3_64_intdigest(b"".join(map(_plain, (*texts, *images))))


def digests_in(content: Content, images: Sequence[str] = ()) -> list[int]:
    """Hash what comes before each reply. Running text has no prompt, so all of it is hashed."""
    if isinstance(content, MarkedText):
        start = content.text.rfind(MARK) + 1 if content.spans[0][0] == 0 else content.spans[0][0]
        return [digest_of([content.text[: start or None]], images)]
    if not isinstance(content, Conversation):
        start = next((place for place, label in enumerate(content["labels"]) if label != IGNORE_INDEX), 0)
        return [digest_of([str(content["input_ids"][: start or None])])]
    # A prompt with no system message is taken for the same as one with any. The row's own digest comes last.
    has_system = bool(content.messages) and content.messages[0]["role"] == "system"
    digests = digests_in(Conversation(content.messages[1:], None), images) if has_system else []
    so_far, seen = xxhash.xxh3_64(), 0
    for message in content.messages:
        if message["role"] == "assistant":
            with_images = so_far.copy()
            with_images.update(b"".join(map(_plain, images[:seen])))
            digests.append(with_images.intdigest())
        so_far.update(_plain(message["content"]))
        seen += message["content"].count(MARK)
    return digests


def joined_digests(finders: Iterable[Callable[[], PromptDigests]]) -> PromptDigests:
    return PromptDigests(*map(np.concatenate, zip(*(find() for find in finders), strict=True)))


def _plain(text: str) -> bytes:
    words = unicodedata.normalize("NFKC", text).casefold().replace(MARK, " ").split()
    return " ".join(words).encode(errors="replace") + b"\0"
