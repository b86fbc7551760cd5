"""Rewards in TRL's form. Each argument is a list with an item for each reply, and so is the result."""

import re
from typing import Any

Chat = list[dict[str, Any]]


def correct(completions: list[Chat], answer: list[int], **others: Any) -> list[float]:
    """1 if the reply's last number is the row's `answer`."""
    found = (re.findall(r"\d+", reply[0]["content"]) for reply in completions)
    return [float(numbers[-1:] == [str(right)]) for numbers, right in zip(found, answer, strict=True)]


def digits(completions: list[Chat], **others: Any) -> list[float]:
    """The share of the reply that is digits, which even a model with random weights can raise."""
    texts = (reply[0]["content"] for reply in completions)
    return [len(re.findall("[0-9]", text)) / max(len(text), 1) for text in texts]
