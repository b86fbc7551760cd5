"""Shows how many rows are done."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from recipe_components.progress import progress_bar

T = TypeVar("T")


def counted(items: Iterable[T], total: int, label: str, done: int = 0) -> Iterator[T]:
    with progress_bar(label, total, done) as bar:
        for count, item in enumerate(items, done + 1):
            bar.update(count, "rows")
            yield item
