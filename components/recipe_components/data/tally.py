"""What happened to the rows of a data set, and how that is told."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from recipe_components.data.examples import IGNORE_INDEX, EncodedRow, Row
from recipe_components.data.messages import REASONING_KEYS
from recipe_components.data.prompt_style import PromptStyle
from recipe_components.data.shapes import Conversation, ReadRow
from recipe_engine.errors import some

MOST_BAD_ROWS_SHOWN = 10
_LONGEST_CAUSE = 1000

_PREFERENCE_KINDS = ("pairs", "desirable", "undesirable")
_WARNINGS = {
    "truncated": "cut to max_length",
    "too long": "dropped for being over max_length",
    "nothing left": "dropped because nothing is taught within max_length",
    "over context": "longer than the context that the model was made for, which max_length would prevent",
    "control token": "with a control token in a message's text, which the model will read as that token",
    "switched": (
        "with reasoning, for which the chat template leaves no place by default. They get the prompt of "
        "`template_variables: {{{switch}: true}}`, so set that wherever the model is to reason, "
        "or set `reasoning: drop`"
    ),
    "reasoning lost": "whose earlier reasoning the chat template leaves out, which `train_on: replies` would teach",
    "no header": "given a reply's header, which the chat template's prompt lacks and other programs must add too",
    "no tools": "with `tools`, which the chat template leaves out, so describe them in the system message instead",
    "joined": "with images, in which a reply's first token takes in the end of its prompt, unlike in use",
    "partly dropped": "split into examples of which some are dropped for max_length",
    "greeting": "whose opening reply is not taught, since the chat template gives no prompt before a first request",
    "reasoning open": "whose reasoning is opened and never closed, as when it was cut off, so mend or remove them",
    "unknown part": (
        "with a reply that has {parts}, which is not known and so is not taught. "
        "Calls go under `tool_calls`, and reasoning under `reasoning_content`"
    ),
    "same replies": "dropped because the chosen and the rejected reply are the same",
    "cut alike": "dropped because max_length cuts both replies to the same tokens",
    "run together": (
        "read as plain text in which the reply follows the prompt with no space and no chat template. If the prompts "
        "are requests to a chat model, set columns: {{question: prompt}}"
    ),
    "no template": (
        "read as plain text to continue, with no chat template. If the prompts are requests to a chat model, set "
        "columns: {{question: prompt}}"
    ),
    "unknown mark": (
        "with {marks}, which may be meant to turn a reply off but is not known, so they are taught all the same. "
        "To turn a reply off, give its message `weight: 0`"
    ),
}
_NOTES = {
    "split": "{count} conversations are split into {pieces} examples, so that each reply has its prompt as in use.",
    "cut up": "{count} long texts are cut into {pieces} examples that fit.",
    "reasoning added": "The chat template writes no reasoning, so in {count} rows it is put before the reply's text.",
    "reasoning dropped": "The reasoning of {count} rows is dropped.",
}


@dataclass
class Tally:
    """It names files by index, so that it stays true in the cache when they move.

    Attributes:
        systems: Up to two of the conversations' system messages, with an empty one for none.
        switch: The template variable that was set for the rows with reasoning.
    """

    totals: dict[str, int] = field(default_factory=dict)
    shapes: dict[str, int] = field(default_factory=dict)
    unused_fields: list[str] = field(default_factory=list)
    unknown_marks: list[str] = field(default_factory=list)
    unknown_parts: list[str] = field(default_factory=list)
    stop_tokens: list[int] = field(default_factory=list)
    systems: list[str] = field(default_factory=list)
    switch: str | None = None
    first_places: dict[str, tuple[int, int]] = field(default_factory=dict)
    bad_rows: list[tuple[int, int, str]] = field(default_factory=list)

    def count(self, what: str, amount: int = 1) -> None:
        self.totals[what] = self.totals.get(what, 0) + amount

    def note(self, event: str, row: Row) -> None:
        self.count(event)
        self.first_places.setdefault(event, (row.file, row.line))

    def note_bad(self, row: Row, cause: str) -> None:
        self.count("bad")
        if len(cause) > _LONGEST_CAUSE:  # It quotes the row, and its remedy is at the end.
            cause = f"{cause[: _LONGEST_CAUSE // 2]} [...] {cause[-_LONGEST_CAUSE // 2 :]}"
        self.bad_rows.append((row.file, row.line, cause))

    def note_row(self, row: Row, read: ReadRow, encoded: EncodedRow, events: set[str]) -> None:
        self.shapes[read.shape] = self.shapes.get(read.shape, 0) + 1
        self.unused_fields += read.unused_fields
        self.unknown_marks += read.unknown_marks
        if isinstance(read.content, Conversation):
            self.count("conversations")
            self.count("with tools", bool(read.content.tools))
            self.count("reasoning apart", any(own.get(REASONING_KEYS[0]) for own in read.content.messages))
            first = read.content.messages[0]
            self.systems = _distinct([*self.systems, first["content"] if first["role"] == "system" else ""], 2)
        if read.unknown_marks:
            self.note("unknown mark", row)
        if len(encoded.examples) > 1 and encoded.is_conversation:
            events = events | {"split"}
        if encoded.examples and (dropped := events & {"too long", "nothing left"}):
            events = events - dropped | {"partly dropped"}
        for event in sorted(events):
            self.note(event, row)
            self.count(f"examples of {event}", len(encoded.examples))
        self.count("rows with examples", bool(encoded.examples))
        for example in encoded.examples:
            self.count("examples")
            self.count("tokens", len(example["labels"]))
            self.count("taught", len(example["labels"]) - example["labels"].count(IGNORE_INDEX))
            if "images" in example.get("note", ()):
                self.count("images", len(example["note"]["images"]))

    def add(self, later: Tally) -> None:
        self.totals = dict(Counter(self.totals) + Counter(later.totals))
        self.shapes = dict(Counter(self.shapes) + Counter(later.shapes))
        self.unused_fields = _distinct(self.unused_fields + later.unused_fields, 100)
        self.unknown_marks = _distinct(self.unknown_marks + later.unknown_marks, 100)
        self.unknown_parts = _distinct(self.unknown_parts + later.unknown_parts, 100)
        self.stop_tokens = sorted({*self.stop_tokens, *later.stop_tokens})
        self.systems = _distinct(self.systems + later.systems, 2)
        self.switch = self.switch or later.switch
        self.first_places = self.first_places | later.first_places | self.first_places
        self.bad_rows = (self.bad_rows + sorted(later.bad_rows))[:MOST_BAD_ROWS_SHOWN]

    def summary(self) -> str:
        totals = Counter(self.totals)
        shapes = ", ".join(f"{count:,} as {name}" for name, count in self.shapes.items())
        taught = "" if totals["prompts"] else f", {totals['taught']:,} of them taught"
        sentences = [
            f"{totals['rows']:,} rows, read {shapes}, give {self._given()} of {totals['tokens']:,} tokens{taught}."
        ]
        sentences += [
            note.format(count=f"{totals[event]:,}", pieces=f"{totals[f'examples of {event}']:,}")
            for event, note in _NOTES.items()
            if totals[event]
        ]
        if self.unused_fields:
            sentences.append(f"Fields not used: {some(self.unused_fields, 6)}.")
        return " ".join(sentences)

    def _given(self) -> str:
        totals = Counter(self.totals)
        good, bad = totals["desirable"], totals["undesirable"]
        kinds = [_counted(totals["pairs"], "pair")] if totals["pairs"] else []
        kinds += [_counted(totals["prompts"], "prompt")] if totals["prompts"] else []
        kinds += (
            [f"{_counted(good + bad, 'labelled row')} ({good:,} desirable, {bad:,} undesirable)"] if good + bad else []
        )
        return " and ".join(kinds) or f"{totals['examples']:,} examples"

    def causes(self, names: Sequence[str]) -> list[str]:
        return [f"{names[file]}:{line}: {cause}" for file, line, cause in self.bad_rows]

    def warnings(self, names: Sequence[str]) -> list[str]:
        details = {"switch": self.switch, "marks": some(self.unknown_marks, 6), "parts": some(self.unknown_parts, 6)}
        lines = [
            f"{self._share(event)} {_WARNINGS[event].format(**details)}; the first is {names[file]}:{line}."
            for event, (file, line) in self.first_places.items()
            if event in _WARNINGS
        ]
        if len(kinds := [kind for kind in _PREFERENCE_KINDS if self.totals.get(kind)]) == 1 and kinds != ["pairs"]:
            lines.append(
                f"every row is labelled as {kinds[0]}, so none has a reply of the other kind to be set against."
            )
        if self.bad_rows:
            lines.append("\n  ".join([f"{self._share('bad')} skipped as bad, starting with:", *self.causes(names)]))
        return lines

    def prompt_style(self) -> PromptStyle:
        totals = Counter(self.totals)
        is_always_switched = self.switch and totals["switched"] == totals["conversations"]
        is_preference = any(totals[kind] for kind in _PREFERENCE_KINDS)
        is_prompts = bool(totals["prompts"])
        return PromptStyle(
            shape=next(iter(self.shapes)) if len(self.shapes) == 1 else "",
            is_plain=not totals["conversations"]
            and (is_preference or is_prompts or set(self.shapes) == {"prompt/completion"}),
            system=self.systems[0] if len(self.systems) == 1 else "",
            has_tools=0 < totals["with tools"] == totals["conversations"],
            switch=self.switch if is_always_switched else None,
            has_reasoning_apart=bool(totals["reasoning apart"]),
            is_preference=is_preference,
            is_prompts=is_prompts,
        )

    def _share(self, what: str) -> str:
        return f"{self.totals[what]:,} of {self.totals['rows']:,} rows"


def _distinct(items: Iterable[str], most: int) -> list[str]:
    return list(dict.fromkeys(items))[:most]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
