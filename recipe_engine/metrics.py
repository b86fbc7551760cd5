"""The numbers of one training step or one validation pass."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any


@dataclass
class Metrics:
    """Sums over micro-batches, which stay on the device until `read`, and values that are logged as they are.

    Attributes:
        count: The tokens or samples that the sums run over.
    """

    count: int = 0
    sums: dict[str, Any] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    started: float = field(default_factory=perf_counter)

    def add(self, other: Metrics) -> None:
        self.count += other.count
        for name, amount in other.sums.items():
            self.sums[name] = self.sums.get(name, 0) + amount
        self.values |= other.values

    def record(self, values: Mapping[str, Any]) -> None:
        """Log these with the step. Components name theirs "group/name"."""
        self.values |= values

    def read(self) -> dict[str, Any]:
        """Plain numbers: a sum named `num_...` as it is, and any other as a mean over the count."""
        divisor = max(self.count, 1)
        means = {
            name: _plain(amount) if name.startswith("num_") else _plain(amount) / divisor
            for name, amount in self.sums.items()
        }
        return means | {"num_label_tokens": self.count} | {name: _plain(item) for name, item in self.values.items()}

    def as_training(self) -> dict[str, Any]:
        values = self.read()
        tokens = values.pop("num_tokens", self.count)
        return values | {"num_tokens_per_step": tokens, "tps": tokens / (perf_counter() - self.started)}

    def as_validation(self) -> dict[str, Any]:
        values = self.read()
        return {"val_loss": values.pop("loss"), **values}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
