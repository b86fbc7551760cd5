"""The order in which a mixture's data sets take turns within an epoch."""

import heapq
import itertools
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

import numpy as np

WhenExhausted = Literal["repeat", "stop", "drop"]


class Interleaving:
    """A set's turn k comes at the time (k + ½) / its share, so that any stretch of the epoch has the right shares.

    Attributes:
        turns: How many each set has in an epoch.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], when_exhausted: WhenExhausted) -> None:
        self.shares = [weight / sum(weights) for weight in weights]
        ends = [size / share for size, share in zip(sizes, self.shares, strict=True)]
        duration = max(ends) if when_exhausted == "repeat" else min(ends)
        by_share = [max(round(duration * share), 1) for share in self.shares]
        self.turns = list(sizes) if when_exhausted == "drop" else by_share
        self.times = [0, *sorted(count / share for count, share in zip(self.turns, self.shares, strict=True))]
        self.totals = [np.minimum(self.turns, np.multiply(self.shares, time)).sum() for time in self.times]

    def between(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield the data set and its turn for each of these positions. Nothing is kept, as an epoch may be huge."""
        # By any time, each set is within a turn of its share. So this time is just before `start`.
        time = float(np.interp(start - len(self.turns), self.totals, self.times))
        taken = [bisect_left(range(count), time, key=partial(self._time, own)) for own, count in enumerate(self.turns)]
        ahead = (zip(itertools.repeat(own), range(taken[own], count)) for own, count in enumerate(self.turns))
        merged = heapq.merge(*ahead, key=lambda pair: self._time(*pair))
        return itertools.islice(merged, start - sum(taken), stop - sum(taken))

    def _time(self, member: int, turn: int) -> float:
        return (turn + 0.5) / self.shares[member]
