"""What a tracker's logger asks of the code that calls the tracker's library."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

Status = Literal["finished", "stopped", "failed"]
# Whatever a client needs to find its run again, as JSON.
Handle = dict[str, str]


class Row(NamedTuple):
    step: int
    time: float
    values: dict[str, float]


class Start(NamedTuple):
    """A run as it starts, or as it resumes after `step`. `facts` are its versions, commit and job id."""

    step: int
    is_resumed: bool
    recipe: str
    settings: dict[str, Any]
    facts: dict[str, str]


class Client(ABC):
    """Calls a tracker's library. Its methods raise on any trouble, and may be called again afterwards.

    Attributes:
        warnings: For the user. They are taken after each call.
    """

    def __init__(self) -> None:
        self.warnings: list[str] = []

    @abstractmethod
    def connect(self, handle: Handle | None) -> Handle:
        """Find the run, or else make one. The handle's "place" says where to look at it. Also the test of health."""

    @abstractmethod
    def start(self, start: Start) -> None: ...

    @abstractmethod
    def metrics(self, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def samples(self, step: int, samples: Sequence[tuple[str, str | None, Path | None]]) -> None:
        """Record samples, each of which is a prompt with the reply or else a file."""

    @abstractmethod
    def end(self, status: Status, reason: str) -> None: ...
