"""Gives an endless stream the numbered items that a loader asks for, and a position to resume from."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from recipe_engine import RecipeError
from recipe_engine.rng import permutation


class Position(NamedTuple):
    """How many passes are done, how many files of this pass, and how many rows of this file."""

    lap: int = 0
    file: int = 0
    row: int = 0


class StreamItems:
    """Reads a bufferful of examples, groups and shuffles it, and hands it out before reading the next.

    A rolling buffer would have to be saved whole. This way, a resume reads one bufferful again and is exact.

    Args:
        group: Sorts examples, given their lengths, into items.
        seed: None for no shuffling.
    """

    first: int
    start: Position
    end: Position
    source: Iterator[tuple[Any, Position]]
    items: list[list[Any]]

    def __init__(
        self, dataset: Any, buffer_size: int, group: Callable[[list[int]], Sequence[Sequence[int]]], seed: int | None
    ) -> None:
        self.dataset = dataset
        self.buffer_size = buffer_size
        self.group = group
        self.seed = seed
        self.load_state_dict({"first": 0, "start": Position()})

    def examples(self, number: int) -> list[Any]:
        """Return the examples of an item. Numbers may skip ahead, as one rank's do; going back starts over."""
        if number < self.first:
            self.load_state_dict({"first": 0, "start": Position()})
        while number >= self.first + len(self.items):
            self.first += len(self.items)
            self._refill()
        return self.items[number - self.first]

    def _refill(self) -> None:
        self.start = self.end
        if not (taken := list(itertools.islice(self.source, self.buffer_size))):
            self.start = Position(self.end.lap + 1)
            self.source = self.dataset.stream(self.start, self.seed)
            if not (taken := list(itertools.islice(self.source, self.buffer_size))):
                raise RecipeError("dataset: a whole pass over the stream gave no example to learn from.")
        self.end = taken[-1][1]
        groups = self.group([len(example["input_ids"]) for example, _ in taken])
        order = range(len(groups)) if self.seed is None else permutation(len(groups), self.seed, "buffer", self.first)
        self.items = [[taken[index][0] for index in groups[place]] for place in order]

    def state_dict(self) -> dict[str, Any]:
        return {"first": self.first, "start": tuple(self.start)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first = state["first"]
        self.start = self.end = Position(*state["start"])
        self.source = self.dataset.stream(self.start, self.seed)
        self.items = []
