"""Statistics of numbers that come a piece at a time, perhaps on several ranks."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from recipe_components.storage.tensor_files import StoredTensor, pieces_of
from recipe_engine.mesh import is_sharded, local_part
from recipe_engine.ranks import Ranks

Key = TypeVar("Key", bound=Hashable)


@dataclass
class Moments:
    """Sums up the finite numbers of some tensors, and only counts the others."""

    count: int = 0
    mean: float = 0.0
    squared_deviations: float = 0.0
    largest: float = 0.0
    non_finite: int = 0

    @torch.no_grad()
    def take_in(self, values: Tensor | StoredTensor) -> None:
        for piece in pieces_of(local_part(values) if is_sharded(values) else values):
            finite = piece[piece.isfinite()].float()
            self.non_finite += len(piece) - len(finite)
            if count := len(finite):
                variance, mean, largest = torch.stack(
                    [*torch.var_mean(finite, correction=0), finite.abs().max()]
                ).tolist()
                self.add(Moments(count, mean, variance * count, largest))

    def add(self, other: "Moments") -> None:
        shift, share = other.mean - self.mean, other.count / max(self.count + other.count, 1)
        self.squared_deviations += other.squared_deviations + shift**2 * self.count * share
        self.mean += shift * share
        self.count += other.count
        self.largest = max(self.largest, other.largest)
        self.non_finite += other.non_finite

    def metrics(self) -> dict[str, float]:
        deviation = math.sqrt(self.squared_deviations / max(self.count, 1))
        metrics = {
            "mean": self.mean,
            "std": deviation,
            "rms": math.hypot(self.mean, deviation),
            "max_abs": self.largest,
        }
        return metrics | ({"non_finite": self.non_finite} if self.non_finite else {})


def of_all(ranks: Ranks, own: Mapping[Key, Moments]) -> dict[Key, Moments]:
    totals: dict[Key, Moments] = defaultdict(Moments)
    for theirs in ranks.gather(dict(own)):
        for key, moments in theirs.items():
            totals[key].add(moments)
    return totals
