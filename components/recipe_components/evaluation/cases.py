"""What a task asks of a model, and what the model answers."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from recipe_components.data.examples import BadRow, Example
from recipe_components.data.image_files import ImageFiles
from recipe_components.data.shapes import Conversation
from recipe_components.data.tally import MOST_BAD_ROWS_SHOWN
from recipe_engine import RecipeError

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Words:
    """A reply less any reasoning, with its calls as `{"name": ..., "arguments": ...}`. For a classifier, a label."""

    text: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)

    def __str__(self) -> str:
        calls = (json.dumps(call, ensure_ascii=False, default=str) for call in self.calls)
        return "\n".join(filter(None, (self.text, *calls)))


@dataclass
class Case:
    """One row of a task.

    Attributes:
        place: Its file and line.
        request: What the model is asked. Running text has none.
        reply: The row's last reply as training would read it: a message, or text.
        reference: The words of that reply. If there are none, or they name no choice, `lack` says why.
        examples: Its tokens, if it is a data set's example and no row.
        is_undesirable: The row's reply is labelled as one not to give, so it is no reference.
    """

    row: dict[str, Any]
    place: str
    request: Conversation | str | list[str] | None = None
    reply: Any = None
    reference: Words | None = None
    lack: str = "the row does not end in a reply to compare with. Add one."
    images: Sequence[Path] = ()
    image_files: ImageFiles | None = None
    choices: Sequence[str] = ()
    right_choice: int | None = None
    examples: Sequence[Example] = ()
    prompt_length: int = 0
    seed: int = 0
    is_undesirable: bool = False

    def expected(self) -> Words:
        if self.reference is None:
            raise BadRow(self.lack)
        return self.reference

    @property
    def prompt(self) -> str:
        """The last thing that the model is told, for a person to read."""
        if isinstance(self.request, Conversation):
            return str(self.request.messages[-1]["content"]) if self.request.messages else ""
        return "\n".join(self.request) if isinstance(self.request, list) else self.request or ""


@dataclass
class Answer:
    """What a model has made of a case. Only the parts that some metric reads are filled.

    Attributes:
        completion: The reply as it was written.
        loss: The negative log-likelihood of the reference, summed over its `label_tokens`.
        label_count: How many labels a classifier has, of which `picked` is its choice and `right` the row's.
        tokens: Those of the completion, with its stop token.
    """

    completion: str | None = None
    words: Words = field(default_factory=Words)
    is_cut: bool = False
    loss: float = 0.0
    label_tokens: int = 0
    picked: int | None = None
    right: int | None = None
    label_count: int = 0
    tokens: Sequence[int] = ()


def sound(items: Iterable[tuple[str, Callable[[], T]]], skips_bad: bool) -> Iterator[T]:
    """Do the work at each place, and refuse the bad rows together. Or leave them out, and say so."""
    causes = []
    for place, work in items:
        try:
            yield work()
        except BadRow as error:
            causes.append(f"{place}: {error}")
            if len(causes) >= MOST_BAD_ROWS_SHOWN and not skips_bad:
                raise RecipeError(*causes, "There may be more.") from None
    if causes and not skips_bad:
        raise RecipeError(*causes)
    if causes:
        log.warning(f"{len(causes):,} of the rows cannot be evaluated and are left out. The first is {causes[0]}")
