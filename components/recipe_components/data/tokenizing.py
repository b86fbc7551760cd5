"""From text with labelled ranges to tokens with labels."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from recipe_components.data.examples import IGNORE_INDEX, MAX_ROW_CHARACTERS, BadRow, Example, MarkedText, too_large

Offsets = Sequence[tuple[int, int]]

# A tokenizer takes about 150 bytes for each character, so a longer text is given to it in windows.
_WINDOW = 2**18
# No token depends on text that is further away.
_MARGIN = 2**10
# No tokenizer joins this to what follows it, and it keeps one that starts each text with a space from adding that.
_WEDGE = "\0"


class TextTokenizer:
    """A text is tokenized whole, as it is in use, and a token is a label if any of its characters is."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._last_tokens: dict[str, int] = {}

    @cached_property
    def opening(self) -> list[int]:
        """The tokens that the tokenizer starts a text with."""
        bare, dressed = (self.tokenizer.encode("a", add_special_tokens=added) for added in (False, True))
        return dressed[: dressed.index(bare[0])]

    def tokens(self, text: str) -> list[int]:
        return self.labelled(MarkedText(text, []))["input_ids"]

    def labelled(self, marked: MarkedText, enough: int | None = None) -> Example:
        """Tokenize a text, or at least so much of it as gives more than `enough` tokens."""
        example: Example = {"input_ids": [], "labels": []}
        for input_ids, offsets in self._windows(marked.text):
            example["input_ids"] += input_ids
            example["labels"] += labels_of(input_ids, offsets, marked)
            if enough and len(example["input_ids"]) > enough:
                break
        return example

    def replies(self, marked: MarkedText, header: str, enough: int | None = None) -> list[Example]:
        """Tokenize a text so that what precedes each span has the tokens that it has as a prompt by itself.

        Where a reply's first characters would join the prompt's last, as two line breaks do, they are kept apart. Such
        a reply gets an example of its own, because the prompts of later replies do have them joined.

        Args:
            header: What most prompts end with. It saves tokenizing them again.
        """
        text, input_ids, offsets = marked.text, list[int](), list[tuple[int, int]]()
        spans = marked.spans
        for own_ids, own_offsets in self._windows(text):
            input_ids += own_ids
            offsets += own_offsets
            if enough and len(input_ids) > enough and len(text) > _WINDOW:
                spans = [span for span in spans if span[0] < offsets[-1][0]]
                break
        joined = [span for span in spans if not self._is_apart(text, span[0], input_ids, offsets, header)]
        apart = MarkedText(text, [span for span in spans if span not in joined])
        examples = [self._kept_apart(text[:end], start, []) for start, end in joined if (start, end) != spans[-1]]
        if joined and spans[-1] in joined:
            return [*examples, self._kept_apart(text[: spans[-1][1]], spans[-1][0], apart.spans)]
        return [*examples, {"input_ids": input_ids, "labels": labels_of(input_ids, offsets, apart)}]

    def joins_a_prompt(self, marked: MarkedText, header: str) -> bool:
        input_ids, offsets = self.with_offsets(marked.text)
        return not all(self._is_apart(marked.text, start, input_ids, offsets, header) for start, _ in marked.spans)

    def with_offsets(self, text: str) -> tuple[list[int], Offsets]:
        _check(text)
        encoded = self.tokenizer(
            text,
            add_special_tokens=False,
            split_special_tokens=False,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        return encoded["input_ids"], encoded["offset_mapping"]

    def _is_apart(self, text: str, start: int, input_ids: list[int], offsets: Offsets, header: str) -> bool:
        last = bisect_right(offsets, start, key=lambda offset: offset[1]) - 1
        if last + 1 < len(offsets) and offsets[last + 1][0] < start:
            return False
        if last >= 0 and header and text.endswith(header, 0, start) and input_ids[last] == self._last_token(header):
            return True
        prompt = self.labelled(MarkedText(text[:start], []), len(input_ids))["input_ids"]
        return input_ids[: len(prompt)] == prompt[: len(input_ids)]

    def _last_token(self, header: str) -> int:
        if header not in self._last_tokens:
            self._last_tokens[header] = self.tokens(header)[-1]
        return self._last_tokens[header]

    def _kept_apart(self, text: str, start: int, earlier: list[tuple[int, int]]) -> Example:
        prompt = self.labelled(MarkedText(text[:start], earlier))
        reply = [token for input_ids, _ in self._windows(text, start) for token in input_ids]
        return {"input_ids": prompt["input_ids"] + reply, "labels": prompt["labels"] + reply}

    def _windows(self, text: str, start: int = 0) -> Iterator[tuple[list[int], Offsets]]:
        """Yield the tokens of the text from `start` on, a window at a time, with their places in the text."""
        _check(text)
        before = _WEDGE if start else ""
        while True:
            input_ids, offsets = self._after(before, text, start)
            if start + _WINDOW >= len(text):
                yield input_ids, offsets
                return
            count = _safe_count(text, offsets, start + _WINDOW - _MARGIN)
            yield input_ids[:count], offsets[:count]
            start = offsets[count - 1][1] if count else start + _WINDOW
            before = text[max(start - _MARGIN, 0) : start]

    def _after(self, before: str, text: str, start: int) -> tuple[list[int], Offsets]:
        input_ids, offsets = self.with_offsets(before + text[start : start + _WINDOW])
        if not before:
            return input_ids, offsets
        first, shift = bisect_right(offsets, len(before), key=lambda offset: offset[1]), start - len(before)
        if before != _WEDGE and first < len(offsets) and offsets[first][0] < len(before):
            return self._after(_WEDGE, text, start)
        return input_ids[first:], [(begin + shift, end + shift) for begin, end in offsets[first:]]


def labels_of(input_ids: list[int], offsets: Offsets, marked: MarkedText) -> list[int]:
    labels = [IGNORE_INDEX] * len(input_ids)
    for start, end in marked.spans:
        first = bisect_right(offsets, start, key=lambda offset: offset[1])
        last = len(offsets) if end == len(marked.text) else bisect_left(offsets, end, key=lambda offset: offset[0])
        labels[first:last] = input_ids[first:last]
    return labels


def _safe_count(text: str, offsets: Offsets, limit: int) -> int:
    """Return how many of a window's tokens to keep: up to the end of a word if one is near, or else of a character."""
    most = min(bisect_right(offsets, limit, key=lambda offset: offset[1]), len(offsets) - 1)
    counts = [count for count in range(most, max(most - 256, 0), -1) if offsets[count][0] >= offsets[count - 1][1]]
    ends = ((count, offsets[count - 1][1]) for count in counts)
    at_words = (count for count, end in ends if text[end].isspace() and text[end - 1].isalnum())
    return next(at_words, counts[0] if counts else len(offsets))


def _check(text: str) -> None:
    if len(text) > MAX_ROW_CHARACTERS:
        raise too_large()
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"the text has half a character, {text[error.start]!a}. Mend or remove it.") from error
