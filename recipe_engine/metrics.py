"""The numbers of one training step or one validation pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any

# Commands that train nothing import this module too, and should not wait for torch.
if TYPE_CHECKING:
    from torch import Tensor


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
    # Each tensor that has come from the device, with its copy, by its id and the count of its changes in place.
    _fetched: dict[tuple[int, int], tuple[Tensor, Tensor]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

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
        """Return a copy with no tensor in it. The host waits once for the device, and only for what is new."""
        tensors = filter(_is_on_device, (*self.sums.values(), *self.values.values()))
        if new := [item for item in tensors if (id(item), item._version) not in self._fetched]:
            for item, copy in zip(new, _on_host(new), strict=True):
                self._fetched[id(item), item._version] = item, copy
        sums, values = ({name: self._plain(item) for name, item in own.items()} for own in (self.sums, self.values))
        return Metrics(self.count, sums, values, self.started)

    def _plain(self, value: Any) -> Any:
        value = self._fetched[id(value), value._version][1] if _is_on_device(value) else value
        return value.tolist() if hasattr(value, "tolist") else value

    def as_validation(self) -> dict[str, Any]:
        values = self.read()
        return {"val_loss": values.pop("loss"), **values}


def _is_on_device(value: Any) -> bool:
    import torch

    return type(value) is torch.Tensor and not value.is_cpu and not value.is_inference()


def _on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Fetch tensors of any types in one copy."""
    import torch

    flat = (item.detach().clone(memory_format=torch.contiguous_format).view(-1) for item in tensors)
    parts = torch.cat([item.view(torch.uint8) for item in flat]).cpu().split([item.nbytes for item in tensors])
    return [part.clone().view(item.dtype).view(item.shape) for part, item in zip(parts, tensors, strict=True)]
