"""Exchanges between ranks that autograd can follow."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def exchanged(rows: Tensor, leaving: Sequence[int], arriving: Sequence[int], group: Any) -> Tensor:
    """Send each rank its number of the rows, in order, and get theirs."""
    return _Exchange.apply(rows, list(leaving), list(arriving), group)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, leaving: list[int], arriving: list[int], group: Any) -> Tensor:
        ctx.way_back = arriving, leaving, group
        received = rows.new_empty(sum(arriving), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), arriving, leaving, group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(gradient, *ctx.way_back), None, None, None


def gathered(own: Tensor, group: Any) -> Tensor:
    """Every rank's tensor, stacked. Each rank uses them differently, so their gradients add up."""
    return _Gather.apply(own, group)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        ctx.group = group
        stacked = own.new_empty(dist.get_world_size(group), *own.shape)
        dist.all_gather(list(stacked), own.contiguous(), group)
        return stacked

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        own = gradient.new_empty(gradient.shape[1:])
        dist.reduce_scatter(own, list(gradient.contiguous()), group=ctx.group)
        return own, None
