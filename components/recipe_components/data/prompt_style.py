"""What all the rows of a data set had in common, so that the trained model can be prompted in the same way."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class PromptStyle:
    """It is kept in a run's summary, as `prompt_style`.

    Attributes:
        shape: The name of the shape that every row had.
        is_plain: The rows were prompts and completions, with no chat template.
        system: The system message that every conversation had.
        has_tools: Every conversation offered tools.
        switch: The template variable that every conversation had set, so that the model may reason.
        has_reasoning_apart: Reasoning was given apart from a reply's content, and so earlier turns' content had none.
        is_preference: The rows were pairs, or replies with a label.
        is_prompts: The rows were prompts, to which the model wrote its own replies.
    """

    shape: str = ""
    is_plain: bool = False
    system: str = ""
    has_tools: bool = False
    switch: str | None = None
    has_reasoning_apart: bool = False
    is_preference: bool = False
    is_prompts: bool = False

    def as_data(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        return {name: value for name, value in asdict(self).items() if value}


def shared_by(styles: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in styles[0].items() if all(style.get(name) == value for style in styles)}
