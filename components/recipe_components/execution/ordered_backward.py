"""One backward pass for several micro-batches, with the very bits that a pass for each would give."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor


def backward_together(losses: Sequence[Tensor]) -> None:
    """Differentiate the losses, and add to each weight's gradient once.

    Left alone, autograd would add a weight's parts as they come, and only then add the gradient that is there. One by
    one, the parts of a micro-batch are summed first, such as a tied embedding's two, and then added to all before.
    """
    sums: dict[Tensor, _Sum] = {}
    for number, loss in enumerate(losses if len(losses) > 1 else ()):
        for node, leaves in _nodes_above_leaves(loss):
            for leaf in leaves.values():
                (sums.get(leaf) or sums.setdefault(leaf, _Sum(leaf))).awaited[number] += 1
            node.register_hook(partial(_collect, number, {slot: sums[leaf] for slot, leaf in leaves.items()}))
    torch.autograd.backward(losses)
    for own in sums.values():
        if own.total is not None:  # Its last part was None, which a hook may not replace.
            own.leaf.backward(own.handed_over())


def _nodes_above_leaves(loss: Tensor) -> Iterator[tuple[Any, dict[int, Tensor]]]:
    """Yield each node that gives a gradient to leaves, with those by their place among its results."""
    unvisited = [loss.grad_fn] if loss.grad_fn else []
    seen = set(unvisited)
    while unvisited:
        node, leaves = unvisited.pop(), {}
        for slot, (following, _) in enumerate(node.next_functions):
            if isinstance(following, torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
                leaves[slot] = following.variable
            elif following is not None and following not in seen:
                seen.add(following)
                unvisited.append(following)
        if leaves:
            yield node, leaves


def _collect(
    number: int, sums: dict[int, "_Sum"], gradients: Sequence[Tensor | None], arrived: object
) -> tuple[Tensor | None, ...]:
    return tuple(sums[slot].take(number, own) if slot in sums else own for slot, own in enumerate(gradients))


class _Sum:
    """Sums one weight's gradient.

    Attributes:
        awaited: How many parts are still to come from each micro-batch that is not in the total yet, in their order.
        parts: The sum so far of each of those.
    """

    def __init__(self, leaf: Tensor) -> None:
        self.leaf = leaf
        self.awaited: Counter[int] = Counter()
        self.parts: defaultdict[int, Tensor | None] = defaultdict(lambda: None)
        self.total: Tensor | None = None
        self.owns_total = False

    def take(self, number: int, part: Tensor | None) -> Tensor | None:
        """Return the total in the place of the last part, and None for any other."""
        if part is not None:
            earlier = self.parts[number]
            self.parts[number] = part if earlier is None else earlier + part
        self.awaited[number] -= 1
        while self.awaited and not self.awaited[first := next(iter(self.awaited))]:
            del self.awaited[first]
            if (complete := self.parts.pop(first, None)) is not None:
                self._add(complete)
        return None if self.awaited or part is None else self.handed_over()

    def _add(self, gradient: Tensor) -> None:
        if self.total is None:
            self.total, self.leaf.grad = self.leaf.grad, None
        if self.total is None:
            self.total = gradient  # Autograd may have given the same tensor to another node too.
        elif self.owns_total:
            self.total += gradient
        else:
            self.total = self.total + gradient
            self.owns_total = type(self.total) is Tensor and not self.total.is_sparse

    def handed_over(self) -> Tensor | None:
        total, self.total = self.total, None
        return total
