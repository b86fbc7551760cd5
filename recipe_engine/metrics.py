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
        """Plain numbers: a sum named `num_...` as it is, and any other as a mean over the count.

        For "group/name", that count is the sum "group/num_label_tokens", if there is one.
        """
        plain, metrics = self.plain(), {}
        for name, amount in plain.sums.items():
            group, _, own_name = name.rpartition("/")
            count = plain.sums.get(f"{group}/num_label_tokens", self.count)
            metrics[name] = amount if own_name.startswith("num_") else amount / max(count, 1)
        return metrics | {"num_label_tokens": self.count} | plain.values

    def plain(self) -> Metrics:
        """A copy with no tensor in it."""
        sums, values = ({name: _plain(item) for name, item in own.items()} for own in (self.sums, self.values))
        return Metrics(self.count, sums, values, self.started)

    def as_validation(self) -> dict[str, Any]:
        values = self.read()
        return {"val_loss": values.pop("loss"), **values}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
