"""Turns tokens into text as they come, and finds stop strings in it."""

from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import Any

from recipe_engine import RecipeError

_PART_OF_A_CHARACTER = "\ufffd"
# Enough of what comes before for the tokenizer to tell whether a word has a space before it.
_LEAD_TOKENS = 8


class ReplyFormat:
    """How replies become text. It has no control token but `shown_tokens`, and in a chat no white space before it."""

    def __init__(
        self,
        tokenizer: Any,
        stop_tokens: Collection[int],
        is_plain: bool,
        shown_tokens: Collection[int] = (),
        stop_strings: Collection[str] = (),
    ) -> None:
        if "" in stop_strings:
            raise RecipeError("A stop string is empty, so every reply would be too. Remove it.")
        special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.hidden = special.union(tokenizer.all_special_ids).difference(shown_tokens)
        self.tokenizer, self.is_plain = tokenizer, is_plain
        self.stop_tokens, self.stop_strings = stop_tokens, stop_strings
        # A token has one byte at least.
        self.reach = max((len(own.encode()) for own in stop_strings), default=0) + _LEAD_TOKENS

    def text(self, lead: list[int], tokens: list[int]) -> str:
        tokens = tokens[:-1] if tokens and tokens[-1] in self.stop_tokens else tokens
        text = self._decoded(lead + tokens)[len(self._decoded(lead)) :]
        return text if self.is_plain else text.lstrip()

    def may_have_stopped(self, tokens: list[int]) -> bool:
        """Look at the last few tokens only, or the time for each would grow with the reply."""
        if not self.stop_strings:
            return False
        latest = islice((token for token in reversed(tokens) if token not in self.hidden), self.reach)
        end = self._decoded(list(latest)[::-1])
        # A character that is cut in two spoils the bytes after it in some tokenizers.
        return end.startswith(_PART_OF_A_CHARACTER) or self.stop_in(end) is not None

    def stop_in(self, text: str) -> int | None:
        """Return where the first stop string begins."""
        return min((text.index(own) for own in self.stop_strings if own in text), default=None)

    def certain_part(self, text: str) -> str:
        """Leave out an end that may yet become a stop string."""
        sizes = [size for own in self.stop_strings for size in range(1, len(own)) if text.endswith(own[:size])]
        return text[: len(text) - max(sizes, default=0)]

    def _decoded(self, tokens: list[int]) -> str:
        kept = [token for token in tokens if token not in self.hidden]
        return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)


class TextStream:
    """Follows one reply. `show` gets its text as it comes, where transformers' streamer would wait for each word."""

    def __init__(self, form: ReplyFormat, prompt: Sequence[int], show: Callable[[str], None] | None = None) -> None:
        self.form, self.show, self.shown = form, show, 0
        self.lead = list(prompt[-_LEAD_TOKENS:]) if form.is_plain else []

    def put(self, tokens: list[int]) -> bool:
        """Take the reply so far, and tell whether it has reached a stop string."""
        if not (self.show or self.form.may_have_stopped(self.lead + tokens)):
            return False
        text = self.form.text(self.lead, tokens).rstrip(_PART_OF_A_CHARACTER)
        if self.form.stop_in(text) is not None:
            return True
        self._advance(self.form.certain_part(text))
        return False

    def end(self, tokens: list[int]) -> str:
        """Return the whole text, without its stop string."""
        text = self.form.text(self.lead, tokens)
        self._advance(text := text[: self.form.stop_in(text)])
        return text

    def _advance(self, text: str) -> None:
        if self.show and (piece := text[self.shown :]):
            self.shown = len(text)
            self.show(piece)
