"""Progress bars: drawn on a terminal, updated in place in a notebook, and now and then a line in a pipe."""

import html
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar

import rich.console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from recipe_engine.errors import printable
from recipe_engine.notebook import in_notebook

log = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_DRAWINGS = 0.5


def can_draw() -> bool:
    return in_notebook() or sys.stderr.isatty()


@dataclass(eq=False)
class Bar:
    """How far some work has come. A total of 1 makes `done` a share."""

    label: str
    total: float
    done: float = 0
    status: str = ""
    board: "_Board | None" = None

    def update(self, done: float, status: str = "") -> None:
        self.done, self.status = done, status
        if self.board:
            self.board.refresh()

    @property
    def count(self) -> str:
        return f"{self.done:.0%}" if self.total == 1 and self.label else f"{self.done:,}/{self.total:,}"

    @property
    def heading(self) -> str:
        return printable(f"{self.label} {self.count}".strip())


class _Board:
    """The bars that are open, in a pipe. One that is opened during another, as an evaluation is, goes under it."""

    def __init__(self) -> None:
        self.bars: list[Bar] = []
        self.drawn = monotonic()

    def refresh(self, at_once: bool = False) -> None:
        if monotonic() - self.drawn > _SECONDS_BETWEEN_LINES and self.bars and not at_once:
            log.info(f"{self.bars[-1].label}: {self.bars[-1].count}  {self.bars[-1].status}".strip())
            self.drawn = monotonic()

    def close(self) -> None:
        return None


class _Terminal(_Board):
    def __init__(self) -> None:
        super().__init__()
        heading, status = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[status]}"))
        self.progress = Progress(
            heading,
            BarColumn(20),
            status,
            console=rich.console.Console(file=sys.stderr, soft_wrap=True),
            refresh_per_second=1 / _SECONDS_BETWEEN_DRAWINGS,
            redirect_stdout=sys.stdout.isatty(),
        )
        self.tasks: dict[Bar, TaskID] = {}
        self.progress.start()

    def refresh(self, at_once: bool = False) -> None:
        for closed in self.tasks.keys() - set(self.bars):
            self.progress.remove_task(self.tasks.pop(closed))
        for bar in self.bars:
            if bar not in self.tasks:
                self.tasks[bar] = self.progress.add_task(bar.heading, total=bar.total, status="")
            self.progress.update(
                self.tasks[bar], completed=bar.done, description=bar.heading, status=printable(bar.status)
            )

    def close(self) -> None:
        self.progress.live.transient = not self.bars
        self.progress.stop()


class _Notebook(_Board):
    """One output of the cell, which is replaced. It needs no widgets, so every front end shows it, and it is saved."""

    def __init__(self) -> None:
        super().__init__()
        self.output: Any = None

    def refresh(self, at_once: bool = False) -> None:
        if not at_once and monotonic() - self.drawn < _SECONDS_BETWEEN_DRAWINGS:
            return
        from IPython.display import display

        lines = [f"{bar.heading}  {printable(bar.status)}" for bar in self.bars]
        drawn = (
            f'<div><progress value="{bar.done}" max="{bar.total}"></progress> {html.escape(line)}</div>'
            for bar, line in zip(self.bars, lines, strict=True)
        )
        content = {"text/plain": "\n".join(lines), "text/html": "".join(drawn)}
        if self.output:
            self.output.update(content, raw=True)
        elif self.bars:
            self.output = display(content, raw=True, display_id=True)
        self.drawn = monotonic()

    def close(self) -> None:
        self.refresh(at_once=True)


_boards: list[_Board] = []


@contextmanager
def progress_bar(label: str, total: float, done: float = 0, stays: bool = False) -> Iterator[Bar]:
    """Show a bar, which `update(done, status)` moves. Unless it `stays`, it is taken away at the end."""
    if is_outermost := not _boards:
        _boards.append(_Notebook() if in_notebook() else _Terminal() if can_draw() else _Board())
    board = _boards[0]
    board.bars.append(bar := Bar(label, total, done, board=board))
    try:
        board.refresh(at_once=stays)
        yield bar
    finally:
        if not (stays and is_outermost):
            board.bars.remove(bar)
        if is_outermost:
            _boards.clear()
            board.close()
        else:
            board.refresh(at_once=True)


def with_progress(items: Sequence[T], label: str) -> Iterator[T]:
    return counted(items, len(items), label)


def counted(items: Iterable[T], total: int, label: str, done: int = 0) -> Iterator[T]:
    """Show how many of the items have come, after so many that were done before."""
    with progress_bar(label, total, done) as bar:
        for count, item in enumerate(items, done + 1):
            yield item
            bar.update(count)
