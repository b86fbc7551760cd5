"""Cross-entropy from hidden states, with only a bounded number of logits in memory at a time."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe_engine.mesh import arithmetic_dtype


@dataclass(frozen=True)
class Tiling:
    """The head is used a tile of rows at a time, which on a CPU stays in the cache, and which swap can read alone."""

    rows: int
    logits: int


def tiling_on(device: torch.device) -> Tiling:
    return Tiling(rows=2048, logits=2**25) if device.type == "cpu" else Tiling(rows=16384, logits=2**27)


@dataclass(frozen=True)
class Squash:
    """What a model does to its head's output."""

    scale: float = 1.0
    cap: float | None = None

    def in_place(self, logits: Tensor) -> Tensor:
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, squashed: Tensor) -> Tensor | float:
        return self.scale * (1 - (squashed / self.cap).square()) if self.cap else self.scale


def summed_cross_entropy(hidden: Tensor, head: nn.Linear, targets: Tensor, squash: Squash) -> Tensor:
    inputs = hidden.to(arithmetic_dtype(hidden)), head.weight, head.bias
    wanted = [torch.is_grad_enabled() and part is not None and part.requires_grad for part in inputs]
    with torch.autocast(hidden.device.type, enabled=False):
        return _CrossEntropy.apply(*inputs, targets, squash, wanted)


def working_bytes(head: nn.Linear, tokens: int | None, device: torch.device) -> int:
    """In fp32: a chunk of logits, a tile of the head and of its logits twice over, and three copies of the states."""
    tiling = tiling_on(device)
    most = max(tiling.logits // head.out_features, 1)
    tokens = most if tokens is None else tokens
    chunk, rows = min(tokens, most), min(tiling.rows, head.out_features)
    return 4 * (chunk * head.out_features + 2 * rows * (head.in_features + chunk) + 3 * tokens * head.in_features)


class _CrossEntropy(torch.autograd.Function):
    """The gradients are made in the forward pass, while the logits are at hand, so no logit is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, squash: Squash, wanted: list[bool]
    ) -> Tensor:
        tiling = tiling_on(hidden.device)
        tiles = [slice(start, start + tiling.rows) for start in range(0, len(weight), tiling.rows)]
        ctx.gradients = to_hidden, to_weight, to_bias = [
            torch.zeros(part.shape, device=hidden.device) if is_wanted else None
            for part, is_wanted in zip((hidden, weight, bias), wanted, strict=True)
        ]
        chunks = max(math.ceil(len(hidden) * len(weight) / tiling.logits), 1)
        size = max(math.ceil(len(hidden) / chunks), 1)
        total = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(hidden), size):
            states, dtype = hidden[start : start + size], hidden.dtype
            logits, partial_sums = [], []
            for tile in tiles:
                raw = F.linear(states, weight[tile].to(dtype), None if bias is None else bias[tile].to(dtype))
                logits.append(squash.in_place(raw.float()))
                partial_sums.append(logits[-1].logsumexp(1, keepdim=True))
            log_sum = torch.cat(partial_sums, 1).logsumexp(1, keepdim=True)
            for tile in reversed(tiles):
                own, columns = logits.pop(), targets[start : start + size, None] - tile.start
                is_here = (columns >= 0) & (columns < own.shape[1])
                columns = columns * is_here
                total += ((log_sum - own.gather(1, columns)) * is_here).sum()
                if not any(wanted):
                    continue
                slope = squash.slope(own)
                to_logits = own.sub_(log_sum).exp_().scatter_add_(1, columns, -is_here.float())
                to_logits = (to_logits if squash == Squash() else to_logits.mul_(slope)).to(dtype)
                if to_hidden is not None:
                    _add_product(to_hidden[start : start + size], to_logits, weight[tile].to(dtype))
                if to_weight is not None:
                    _add_product(to_weight[tile], to_logits.T, states)
                if to_bias is not None:
                    to_bias[tile] += to_logits.sum(0)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        # Handed over, so that autograd can keep the head's gradient without copying it.
        gradients = vars(ctx).pop("gradients")
        return *(None if part is None else part.mul_(factor) for part in gradients), None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype is total.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right
