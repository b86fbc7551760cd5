"""The rows that a data set was made from, so that a model can be prompted with them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recipe_components.data.examples import Row
from recipe_components.data.image_files import ImageFiles
from recipe_components.data.shapes import ShapeReader


class RowImages(NamedTuple):
    """How rows name their images. `folders` has, for each file, where its paths start."""

    files: ImageFiles
    folders: Sequence[Path]
    fields: Sequence[str]


@dataclass(frozen=True)
class RowSet:
    """Rows, and how to read them.

    Attributes:
        names: Those of the rows' files.
        chosen: Gives the numbers of the rows that count, if not all do.
        fields: For a classifier, those of its one or two texts, and then that of its label.
    """

    source: Iterable[Row]
    names: Sequence[str]
    shapes: ShapeReader = field(default_factory=lambda: ShapeReader({}, {}))
    images: RowImages | None = None
    chosen: Callable[[], np.ndarray] | None = None
    fields: Sequence[str] = ()

    def __iter__(self) -> Iterator[Row]:
        if self.chosen is None:
            yield from self.source
            return
        left = set(self.chosen().tolist())
        for number, row in enumerate(self.source):
            if number in left:
                left.remove(number)
                yield row
            if not left:
                return

    def place_of(self, row: Row) -> str:
        return f"{self.names[row.file]}:{row.line}"
