"""What the data modules hand to each other."""

from typing import TypedDict

NOT_TAUGHT = -100


class Example(TypedDict):
    """Labels are unshifted: each is its own position's token, or NOT_TAUGHT."""

    input_ids: list[int]
    labels: list[int]


class BadRow(Exception):
    """One row cannot be used. The message gives the cause and the remedy; the data set adds the place."""
