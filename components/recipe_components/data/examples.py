"""What the data modules hand to each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, TypedDict

from recipe_engine.declarations import DatasetInfo, LoaderInfo

IGNORE_INDEX = -100
SIDES = ("chosen", "rejected")

# Far above real data. They keep a wrong or hostile file from taking hours, or all memory, to be refused.
MAX_ROW_CHARACTERS = 2**24
MAX_NESTING = 64
MAX_MESSAGES = 1000


class BadRow(Exception):
    """One row cannot be used. The message gives the cause and the remedy; the data set adds the place."""


class Row(NamedTuple):
    """A row as its file has it, or a BadRow in its place, with the index of its file and its line there."""

    value: Any
    file: int
    line: int


@dataclass(frozen=True)
class MarkedText:
    """Text, and the ranges of its characters that are labels."""

    text: str
    spans: list[tuple[int, int]]


class Example(TypedDict):
    """Labels are unshifted: each is its position's token, or IGNORE_INDEX. A note is cached beside them, as JSON.

    A stream's example may be only a placeholder, whose `complete` makes the real one on the rank that trains on it.
    """

    input_ids: list[int]
    labels: list[int]
    note: NotRequired[Any]
    image_inputs: NotRequired["ImageInputs"]
    complete: NotRequired[Callable[[], "Example"]]
    prompt: NotRequired["PromptRow"]


class PromptRow(TypedDict):
    """A prompt that the model is to reply to.

    Attributes:
        row: All of its row's fields.
        place: Its file and line.
        key: A hash of the row, which is the same wherever that stands.
        request: The messages, or the text that is to be continued.
        origin: Its data set, if the objective tells those of a mixture apart.
    """

    input_ids: list[int]
    row: dict[str, Any]
    place: str
    key: int
    request: list[dict[str, Any]] | str
    tools: list[dict[str, Any]] | None
    origin: NotRequired["Origin"]


class Outcome(TypedDict):
    """What is known of a reply that was sampled. A batch has one for each example, under `example_outcomes`.

    Attributes:
        group: The same number for the replies to one prompt, which are all on one rank.
        reward: None if no reward applies to it.
        logprobs: Those of its tokens as they were drawn, at the `temperature`.
        is_fresh: The model's weights are still those that it was drawn from.
    """

    group: int
    reward: float | None
    is_cut: bool
    logprobs: list[float]
    temperature: float
    is_fresh: bool


class Preference(TypedDict, total=False):
    """A pair of replies, each after their prompt, or one alone that is to be taken as good or as bad."""

    chosen: Example
    rejected: Example


class EncodedRow(NamedTuple):
    """A row's examples. Those of a conversation begin alike, and so belong together."""

    examples: list[Example]
    is_conversation: bool
    prompt_digests: Sequence[int] = ()


class Origin(NamedTuple):
    """The data set of a mixture that an example is from, and the number of examples in that, or ENDLESS."""

    name: str
    loss_weight: float
    size: int


class ImageInputs(TypedDict):
    """What a processor makes of an example, besides its tokens.

    Attributes:
        per_token: Model arguments with a row for each token, such as token types.
        per_image: The others, such as pixels. Those of several examples are joined along their first dimension.
    """

    count: int
    per_token: dict[str, Any]
    per_image: dict[str, Any]


def too_large() -> BadRow:
    return BadRow(
        f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it, or check the file's format."
    )


def too_deep() -> BadRow:
    return BadRow(f"the row nests deeper than the limit of {MAX_NESTING} levels. Flatten it.")


def stop_tokens_of(dataloader: object) -> list[int]:
    """Return the tokens that the replies of a loader's data end with."""
    return list(DatasetInfo(LoaderInfo(dataloader).dataset).stop_tokens)
