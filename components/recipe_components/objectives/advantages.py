"""How much better each sampled reply is than the others of its group."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from recipe_components.data.examples import Outcome

_SMALLEST_DEVIATION = 1e-4


class Baseline(NamedTuple):
    """The mean of a group's rewards, and their standard deviation as estimated from a sample."""

    mean: float
    deviation: float

    @classmethod
    def of(cls, rewards: Iterable[float | None]) -> "Baseline":
        """`statistics` does not round, so equal rewards have a deviation and advantages of exactly 0."""
        known = [own for own in rewards if own is not None]
        return cls(statistics.mean(known or [0.0]), statistics.stdev(known) if len(known) > 1 else 0.0)

    def advantage(self, reward: float | None, is_scaled: bool) -> float:
        if reward is None:
            return 0.0
        return (reward - self.mean) / (self.deviation + _SMALLEST_DEVIATION if is_scaled else 1)


def baselines_of(outcomes: Iterable[Outcome]) -> dict[int, Baseline]:
    rewards = defaultdict(list)
    for own in outcomes:
        rewards[own["group"]].append(own["reward"])
    return {group: Baseline.of(own) for group, own in rewards.items()}
