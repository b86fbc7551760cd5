"""The processes of a job, and the few small things that they must agree on."""

import pickle
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from recipe_engine.errors import RecipeError, TrainingError, first_line

T = TypeVar("T")

# For the life of the process, as the default group is, so that a second run need not connect again.
_groups: dict[Any, Any] = {}


@dataclass
class Ranks:
    """Every rank must make the same calls in the same order. With one rank, they cost nothing.

    Attributes:
        timeout: How long a rank waits for another that gives no sign of life.
        channel: Each has a gloo group of its own, so that two threads can each use one.
    """

    rank: int = 0
    count: int = 1
    timeout: timedelta = field(default=timedelta(minutes=10))
    channel: str = "main"

    def __post_init__(self) -> None:
        self.control = self.group_among([range(self.count)], "gloo") if self.count > 1 else None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def group_among(self, lines: Sequence[Sequence[int]], backend: str | None = None) -> Any:
        """The process group of the line that this rank is in, or None. No rank is in two lines."""
        key = tuple(map(tuple, lines)), self.timeout, backend and self.channel
        if key not in _groups:
            made = {line: dist.new_group(list(line), self.timeout, backend) for line in key[0]}
            _groups[key] = next((group for line, group in made.items() if self.rank in line), None)
        return _groups[key]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank."""
        values = [value] * self.count
        if self.control:
            dist.all_gather_object(values, value, self.control)
        return values

    def all(self, holds: bool) -> bool:
        return all(self.gather(holds))

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of work that may take any time, and that does not itself use this channel.

        If any rank is refused, all raise its error.
        """
        if not self.control:
            return [work()]
        done = threading.Event()
        heartbeat = threading.Thread(target=self._say_busy_until, args=(done,), name="heartbeat", daemon=True)
        heartbeat.start()
        try:
            outcome: tuple[Any, Any] = work(), None
        except (RecipeError, TrainingError) as error:
            outcome = None, _portable(error)
        finally:
            done.set()
        heartbeat.join()
        while not all(outcomes := self.gather(outcome)):
            pass
        if failures := [error for _, error in outcomes if error]:
            raise outcome[1] or failures[0]
        return [result for result, _ in outcomes]

    def without_timeout(self, work: Callable[[], T]) -> T:
        """Do work of any length on every rank, kept from the collective timeout as in `each`. The result stays here."""
        own: list[T] = []
        self.each(lambda: own.append(work()))
        return own[0]

    def from_first(self, work: Callable[[], T]) -> T:
        """Only the first rank does the work, and all get its result."""
        return self.each(work if self.is_first else lambda: None)[0]  # type: ignore[return-value]

    def _say_busy_until(self, done: threading.Event) -> None:
        try:
            while not done.wait(min(self.timeout.total_seconds() / 4, 5)):
                self.gather(None)
        except RuntimeError:  # A rank is lost. The work's own thread finds that out next.
            return


def _portable(error: Exception) -> Exception:
    """A user's own kind of error may not survive the way to the other ranks."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return (RecipeError if isinstance(error, RecipeError) else TrainingError)(first_line(error))
    return error
