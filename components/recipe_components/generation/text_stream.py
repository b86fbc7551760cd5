"""Turns tokens into text as they come."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

_PART_OF_A_CHARACTER = "\ufffd"
# Enough of the prompt for the tokenizer to tell whether the first new word has a space before it.
_LEAD_TOKENS = 8


class TextStream:
    """A streamer for transformers' `generate`, whose own would hold text back until each word ends.

    Attributes:
        text: All that was shown. It has no control token but `shown_tokens`, and a reply has no white space before it.
    """

    def __init__(
        self,
        tokenizer: Any,
        stops: Collection[int],
        is_plain: bool,
        show: Callable[[str], None] | None,
        shown_tokens: Collection[int] = (),
    ) -> None:
        special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.hidden = special.union(tokenizer.all_special_ids).difference(shown_tokens)
        self.tokenizer, self.stops, self.is_plain, self.show = tokenizer, stops, is_plain, show
        self.lead: list[int] | None = None
        self.tokens: list[int] = []
        self.text, self.has_stopped = "", False

    def put(self, tokens: Tensor) -> None:
        """The first call brings the prompt."""
        if self.lead is None:
            self.lead = tokens.flatten().tolist()[-_LEAD_TOKENS:] * self.is_plain
            return
        for token in tokens.flatten().tolist():
            self.has_stopped = self.has_stopped or token in self.stops
            self.tokens += [] if self.has_stopped else [token]
        self._advance(self._whole().rstrip(_PART_OF_A_CHARACTER))

    def end(self) -> None:
        self._advance(self._whole())

    def _whole(self) -> str:
        lead = self.lead or []
        text = self._decoded(lead + self.tokens)[len(self._decoded(lead)) :]
        return text if self.is_plain else text.lstrip()

    def _decoded(self, tokens: list[int]) -> str:
        kept = [token for token in tokens if token not in self.hidden]
        return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)

    def _advance(self, text: str) -> None:
        if piece := text[len(self.text) :]:
            self.text += piece
            if self.show:
                self.show(piece)
