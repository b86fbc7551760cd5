"""What happened to the rows of a data set, and how that is told."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from recipe_components.data.examples import Row
from recipe_engine.errors import some

MOST_BAD_ROWS_SHOWN = 10

_EVENTS = {
    "truncated": "cut to max_length",
    "too long": "dropped for being over max_length",
    "nothing left": "dropped because nothing is taught within max_length",
    "control token": "with a control token in a message's text, which the model will read as that token",
    "reasoning": "with reasoning_content in the last reply that the chat template leaves out",
}


@dataclass
class Tally:
    """It names files by index, so that it stays true in the cache when they move."""

    totals: dict[str, int] = field(default_factory=dict)
    shapes: dict[str, int] = field(default_factory=dict)
    unused_fields: list[str] = field(default_factory=list)
    stop_tokens: list[int] = field(default_factory=list)
    first_places: dict[str, tuple[int, int]] = field(default_factory=dict)
    bad_rows: list[tuple[int, int, str]] = field(default_factory=list)

    def count(self, what: str, amount: int = 1) -> None:
        self.totals[what] = self.totals.get(what, 0) + amount

    def note(self, event: str, row: Row) -> None:
        self.count(event)
        self.first_places.setdefault(event, (row.file, row.line))

    def note_bad(self, row: Row, cause: str) -> None:
        self.count("bad")
        self.bad_rows.append((row.file, row.line, cause))

    def add(self, later: Tally) -> None:
        self.totals = dict(Counter(self.totals) + Counter(later.totals))
        self.shapes = dict(Counter(self.shapes) + Counter(later.shapes))
        self.unused_fields = list(dict.fromkeys(self.unused_fields + later.unused_fields))[:100]
        self.stop_tokens = sorted({*self.stop_tokens, *later.stop_tokens})
        self.first_places = later.first_places | self.first_places
        self.bad_rows = (self.bad_rows + sorted(later.bad_rows))[:MOST_BAD_ROWS_SHOWN]

    def summary(self) -> str:
        totals = Counter(self.totals)
        shapes = ", ".join(f"{count:,} as {name}" for name, count in self.shapes.items())
        unused = f" Fields not used: {some(self.unused_fields, 6)}." if self.unused_fields else ""
        return (
            f"{totals['rows']:,} rows, read {shapes}, give {totals['examples']:,} examples of {totals['tokens']:,} "
            f"tokens, {totals['taught']:,} of them taught.{unused}"
        )

    def causes(self, names: Sequence[str]) -> list[str]:
        return [f"{names[file]}:{line}: {cause}" for file, line, cause in self.bad_rows]

    def warnings(self, names: Sequence[str]) -> list[str]:
        lines = [
            f"{self._share(event)} {_EVENTS[event]}; the first is {names[file]}:{line}."
            for event, (file, line) in self.first_places.items()
        ]
        if self.bad_rows:
            lines.append("\n  ".join([f"{self._share('bad')} skipped as bad, starting with:", *self.causes(names)]))
        return lines

    def _share(self, what: str) -> str:
        return f"{self.totals[what]:,} of {self.totals['rows']:,} rows"
