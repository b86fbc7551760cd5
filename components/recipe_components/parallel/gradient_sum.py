"""Adds up, once a step, the gradients of ranks that hold the same weights."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from recipe_engine.mesh import local_part

_BUCKET_BYTES = 2**25
# One bucket is filled or emptied while the other travels.
_BUCKETS_IN_FLIGHT = 2


class GradientSum:
    """Not DistributedDataParallel, which cannot follow swapped gradients, shards or a pipeline's tied embedding."""

    def __init__(self, names: Sequence[str], group: Any, divisor: int) -> None:
        self.divisor = divisor
        self.names = names
        self.group = group

    @torch.no_grad()
    def carry_out(self, model: nn.Module) -> None:
        parameters = dict(model.named_parameters())
        trained = [parameters[name] for name in self.names if parameters[name].requires_grad]
        in_flight: deque[tuple[Any, Tensor, list[Tensor]]] = deque()
        for bucket in _buckets(self._gradients_of(trained)):
            flat = torch.cat([gradient.reshape(-1) for gradient in bucket]).div_(self.divisor)
            in_flight.append((dist.all_reduce(flat, group=self.group, async_op=True), flat, bucket))
            if len(in_flight) == _BUCKETS_IN_FLIGHT:
                _hand_back(*in_flight.popleft())
        while in_flight:
            _hand_back(*in_flight.popleft())

    def _gradients_of(self, parameters: list[nn.Parameter]) -> Iterator[Tensor]:
        """A parameter that no rank has used gets none, so that the optimizer passes over it as in one process."""
        if not parameters:
            return
        users = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32)
        dist.all_reduce(users, group=self.group)
        for parameter, is_used in zip(parameters, users.tolist(), strict=True):
            if is_used:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = gradient.to_dense() if gradient.is_sparse else gradient
                yield local_part(parameter.grad)


def _buckets(gradients: Iterator[Tensor]) -> Iterator[list[Tensor]]:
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
