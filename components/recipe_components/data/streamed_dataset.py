"""What the data sets share that tokenize their rows as training needs them."""

import hashlib
import itertools
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from recipe_components.data.cache import refuse_bad_rows
from recipe_components.data.examples import Example, Row
from recipe_components.data.stream import Position, completed
from recipe_components.data.tally import Tally
from recipe_components.data.tokenized_dataset import TokenizedDataset
from recipe_engine import ENDLESS
from recipe_engine.rng import permutation

log = logging.getLogger(__name__)


class StreamedDataset(TokenizedDataset, ABC):
    """A data set that is endless once `begin_stream` is called in place of `prepare`."""

    preview_rows: ClassVar = 100
    is_endless = False

    @abstractmethod
    def rows_in(self, file: int) -> Iterator[Any]:
        """Yield the rows of one of the files, from its start."""

    def examples_of(self, row: Row) -> tuple[list[Example], Tally]:
        ((examples, *_),), counted = self.encoder.encode([row])
        return examples, counted

    def __len__(self) -> int:
        return ENDLESS if self.is_endless else super().__len__()

    def begin_stream(self, names: list[str], identity: object) -> None:
        """Read the first rows, which show a wrong shape before the model loads, and other data on resume.

        Args:
            names: Those of the files.
            identity: What else must stay the same on resume, as plain data.
        """
        self.is_endless, self.names = True, names
        rows = [row for row, _ in itertools.islice(self._rows_from(Position(), None), self.preview_rows)]
        encoded, counted = self.encoder.encode(rows)
        examples = [example for row in encoded for example in (row.examples or (None,))]
        tally = Tally()
        tally.add(counted)
        refuse_bad_rows(tally, self.names, self.on_bad_row)
        self.summary, self.warnings = f"A stream, whose first {tally.summary()}", tally.warnings(self.names)
        self.stop_tokens, self.prompt_style = tally.stop_tokens, tally.prompt_style().as_data()
        self.fingerprint = hashlib.sha256(json.dumps([identity, examples]).encode()).hexdigest()

    def stream(self, start: Position, seed: int | None) -> Iterator[tuple[Example, Position]]:
        """The rest of one pass: each example, and the position after it. A seed shuffles the order of the files."""
        tally, taken = Tally(), start.example
        for row, position in self._rows_from(start, seed):
            examples, counted = self.examples_of(row)
            refuse_bad_rows(counted, self.names, self.on_bad_row)
            tally.add(counted)
            for count, example in enumerate(examples[taken:], taken + 1):
                yield (
                    example,
                    position if count == len(examples) else position._replace(row=row.line - 1, example=count),
                )
            taken, left_out = 0, tally.totals["rows"] - tally.totals.get("rows with examples", 0)
            if not examples and left_out == 10 ** (len(str(left_out)) - 1):
                self._warn(tally)  # At 1, 10, 100, ..., since a pass may never end.
        self._warn(tally)

    def one_pass(self) -> Iterator[Mapping[str, Any]]:
        return (completed(example) for example, _ in self.stream(Position(), None))

    def _warn(self, tally: Tally) -> None:
        for warning in tally.warnings(self.names):
            log.warning(f"So far in the stream: {warning}")

    def _rows_from(self, start: Position, seed: int | None) -> Iterator[tuple[Row, Position]]:
        count = len(self.names)
        order = list(range(count)) if seed is None else permutation(count, seed, "files", start.lap).tolist()
        for turn in range(start.file, count):
            skipped = start.row if turn == start.file else 0
            for line, value in itertools.islice(enumerate(self.rows_in(order[turn]), 1), skipped, None):
                yield Row(value, order[turn], line), Position(start.lap, turn, line)
