"""Overlaps the replicas' all-reduce with the backward pass of a step's last micro-batch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from recipe_components.parallel.gradient_sum import buckets_of
from recipe_components.parallel.wire import Wire
from recipe_engine import TrainingError

_IN_PARTS = (
    "Memory ran out, and the step cannot be taken again, because a weight's gradient arrives in several parts and the "
    "other ranks have the first. Lower step_scheduler.local_batch_size. Checkpoints are untouched."
)


class OverlappedSum:
    """Sums one step's gradients, each bucket as soon as the backward pass has filled it.

    Every rank sends the same buckets in the same order, once for each pass that it completes, whatever weights it has
    used. So a rank that runs out of memory can take its step again alone: what it has sent was complete, and stands.

    Attributes:
        summed: The parameters that need no further sum, once the last micro-batch is over.
    """

    def __init__(self, wire: Wire, parameters: Sequence[Tensor]) -> None:
        self.wire, self.parameters = wire, parameters
        # About the order in which gradients arrive. A learnt order would make a resumed run add up in another way.
        self.buckets = list(buckets_of(parameters))[::-1]
        self.summed: set[Tensor] = set()
        self.sent: list[tuple[Any, Tensor]] = []
        self.used: set[Tensor] = set()

    @contextmanager
    def around_microbatch(self, is_last: bool) -> Iterator[None]:
        # Only an attempt that has failed leaves buckets behind.
        self.standing = {parameter for bucket in self.buckets[: len(self.sent)] for parameter in bucket}
        self.arrivals: Counter[Tensor] = Counter()
        with ExitStack() as hooks:
            for parameter in self.parameters if is_last else self.standing:
                hook = self._drop if parameter in self.standing else self._arrive
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            yield
        if is_last:
            while len(self.sent) < len(self.buckets):
                self._send_next()
            self._hand_back()

    def _drop(self, parameter: Tensor) -> None:
        self.arrivals[parameter] += 1
        if self.arrivals[parameter] > 1:
            raise TrainingError(_IN_PARTS)
        parameter.grad = None

    def _arrive(self, parameter: Tensor) -> None:
        self.arrivals[parameter] += 1
        while len(self.sent) < len(self.buckets) and all(own in self.arrivals for own in self.buckets[len(self.sent)]):
            self._send_next()

    @torch.no_grad()
    def _send_next(self) -> None:
        """The bucket takes its gradients' place in memory. Nothing changes unless there is room for it."""
        bucket = self.buckets[len(self.sent)]
        parts = [(torch.zeros_like(own) if own.grad is None else own.grad.to_dense()).reshape(-1) for own in bucket]
        flat = parts[0] if len(parts) == 1 else torch.cat(parts)
        self.sent.append((self.wire.start_sum(flat), flat))
        self.used.update(own for own in bucket if own.grad is not None)
        for parameter in bucket:
            parameter.grad = None

    @torch.no_grad()
    def _hand_back(self) -> None:
        """A weight that no rank has used is left with no gradient, so that the optimizer passes over it."""
        # Two counts in one number: the ranks that have got more of a gradient since it left, and those that sent one.
        base = self.wire.size + 1
        flags = [(base if own.grad is not None else 0) + (1 if own in self.used else 0) for own in self.parameters]
        self.wire.start_sum(counts := torch.tensor(flags, dtype=torch.int32)).wait()
        found = {own: divmod(count, base) for own, count in zip(self.parameters, counts.tolist(), strict=True)}
        self.summed = {parameter for parameter, (has_more, _) in found.items() if not has_more}
        for bucket, (work, flat) in zip(self.buckets, self.sent, strict=True):
            work.wait()
            for parameter, total in zip(bucket, flat.split([own.numel() for own in bucket]), strict=True):
                (has_more, is_used), total = found[parameter], total.view(parameter.shape)
                if has_more:  # As under reentrant recomputation. The usual sum follows, so each rank keeps a share.
                    total.div_(self.wire.size).add_(0 if parameter.grad is None else parameter.grad)
                parameter.grad = total if is_used or has_more else None
        self.sent, self.used = [], set()
