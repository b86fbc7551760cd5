"""The reward of grpo.py."""

from typing import Any


def checksum(completion_ids: list[list[int]], **others: Any) -> list[float]:
    """It costs nothing, teaches nothing, and ties no group, so both trainers keep the same work at every step."""
    return [sum(tokens) % 1009 / 1009 for tokens in completion_ids]
