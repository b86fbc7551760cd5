"""Adds up, once a step, the gradients of ranks that hold the same weights."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from recipe_components.parallel.wire import Wire
from recipe_engine.mesh import local_part

_BUCKET_BYTES = 2**25
# One bucket is filled or emptied while the other travels.
_BUCKETS_IN_FLIGHT = 2


class GradientSum:
    """Does the all-reduce. DistributedDataParallel cannot follow swapped gradients, shards or a tied embedding."""

    def __init__(self, wire: Wire, divisor: int) -> None:
        self.wire = wire
        self.divisor = divisor

    @torch.no_grad()
    def carry_out(self, parameters: Sequence[Tensor]) -> None:
        in_flight: deque[tuple[Any, Tensor, list[Tensor]]] = deque()
        for bucket in buckets_of(local_part(item.grad) for item in self.used_by_any(parameters)):
            flat = torch.cat([gradient.reshape(-1) for gradient in bucket]).div_(self.divisor)
            in_flight.append((self.wire.start_sum(flat), flat, bucket))
            if len(in_flight) == _BUCKETS_IN_FLIGHT:
                _hand_back(*in_flight.popleft())
        while in_flight:
            _hand_back(*in_flight.popleft())

    def used_by_any(self, parameters: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yield the parameters that any rank has used, each with a gradient. The optimizer passes over the others."""
        if not parameters:
            return
        users = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32)
        self.wire.start_sum(users).wait()
        for parameter, is_used in zip(parameters, users.tolist(), strict=True):
            if is_used:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = gradient.to_dense() if gradient.is_sparse else gradient
                yield parameter


def buckets_of(gradients: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Group neighbouring gradients, or their parameters, into buckets that each travel as one tensor."""
    bucket: list[Tensor] = []
    size = 0
    for gradient in gradients:
        if bucket and (size + gradient.nbytes > _BUCKET_BYTES or _kind(gradient) != _kind(bucket[0])):
            yield bucket
            bucket, size = [], 0
        bucket.append(gradient)
        size += gradient.nbytes
    if bucket:
        yield bucket


def _kind(tensor: Tensor) -> tuple[torch.dtype, torch.device]:
    return tensor.dtype, tensor.device


def _hand_back(work: Any, flat: Tensor, bucket: list[Tensor]) -> None:
    work.wait()
    for gradient, total in zip(bucket, flat.split([gradient.numel() for gradient in bucket]), strict=True):
        gradient.copy_(total.view(gradient.shape))
