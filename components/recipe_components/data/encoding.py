"""From marked text to tokens and labels."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

from recipe_components.data.chat_masks import MarkedText
from recipe_components.data.examples import NOT_TAUGHT, Example


def encode(tokenizer: Any, texts: Sequence[MarkedText]) -> list[Example]:
    """Each text is tokenized whole, as it is in use. A token is taught if any of its characters is."""
    if not texts:
        return []
    encoded = tokenizer(
        [marked.text for marked in texts],
        add_special_tokens=False,
        return_offsets_mapping=True,
        return_attention_mask=False,
        verbose=False,
    )
    examples: list[Example] = []
    for marked, input_ids, offsets in zip(texts, encoded["input_ids"], encoded["offset_mapping"], strict=True):
        labels = [NOT_TAUGHT] * len(input_ids)
        for start, end in marked.spans:
            first = max(bisect_right(offsets, start, key=lambda offset: offset[1]), 1)
            last = bisect_left(offsets, end, key=lambda offset: offset[0])
            labels[first:last] = input_ids[first:last]
        examples.append({"input_ids": input_ids, "labels": labels})
    return examples
