"""Measures what a micro-batch needs of memory, by one forward pass over the run's longest example."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from recipe_components.models.recompute import recomputation_paused
from recipe_engine.protocols import Batch, Span
from recipe_engine.recipe import BaseRecipe

log = logging.getLogger(__name__)

# A backward pass holds the gradient that arrives and up to two that it makes, each the size of a saved tensor.
_GRADIENTS_AT_ONCE = 3
# Of an MLP. It stands in where blocks save nothing, because nothing in or before them is trained.
_USUAL_WIDENING = 4


@dataclass(frozen=True)
class Footprint:
    """Bytes, for the run's largest micro-batch.

    Attributes:
        saved: What each block keeps for the backward pass.
        inputs: What each keeps if it is recomputed.
        outside: What the rest of the model keeps.
        in_block: What a block needs besides, while it runs.
        in_loss: The same for the head and the loss.
        in_validation: All that validation needs.
    """

    tokens: int | None
    saved: list[int]
    inputs: list[int]
    outside: int
    in_block: int
    in_loss: int
    in_validation: int


def measure(run: BaseRecipe, blocks: Sequence[nn.Module], weight_buffers: Iterable[Tensor]) -> Footprint:
    scheduler: Any = run.step_scheduler
    spans = getattr(scheduler, "spans_ahead", lambda: [Span(1, 0, 1)])
    is_padded = getattr(run.dataloader, "may_pad", True) or not getattr(run.objective, "attention_per_example", False)
    span, length, tokens = _extremes(run.dataloader, spans(), is_padded)
    if not tokens:
        log.warning("swap: the examples' lengths are not known, so the plan is sized by the next micro-batch alone.")
    validation = [
        _extremes(loader, scheduler.validation_spans(slot, loader), is_padded)[2]
        for slot, loader in run.validation_dataloaders.items()
        if hasattr(scheduler, "validation_spans")
    ]
    tally = _Tally(blocks, [*weight_buffers, *run.model.parameters(), *run.model.buffers()])
    _run_forward(run, _peek(run.dataloader, span), tally)

    def scaled(nbytes: int, count: int = tokens) -> int:
        return round(nbytes * count / length) if tokens else nbytes

    for_loss = getattr(run.objective, "working_bytes", lambda count: 0)
    most_validated = max(validation, default=0)
    return Footprint(
        tokens=tokens or None,
        saved=[scaled(nbytes) for nbytes in tally.saved[:-1]],
        inputs=[scaled(nbytes) for nbytes in tally.inputs],
        outside=scaled(tally.saved[-1]),
        in_block=scaled(_GRADIENTS_AT_ONCE * max(*tally.largest[:-1], _USUAL_WIDENING * max(tally.inputs))),
        in_loss=scaled(_GRADIENTS_AT_ONCE * tally.largest[-1]) + for_loss(tokens or None),
        in_validation=max(scaled(max(tally.saved) + tally.largest[-1], most_validated), for_loss(most_validated)),
    )


def _extremes(loader: Any, spans: Iterable[Span], is_padded: bool) -> tuple[Span, int, int]:
    """The longest example or pack, its tokens, and the most in a micro-batch. With no lengths, the first span."""
    longest, most_in_one, most = Span(1, 0, 1), 0, 0
    for span in spans:
        lengths = loader.lengths_in(span) if hasattr(loader, "lengths_in") else None
        if lengths is None:
            return span, 0, 0
        most = max(most, max(lengths) * len(lengths) if is_padded else sum(lengths))
        if max(lengths) > most_in_one:
            most_in_one, start = max(lengths), span.start + lengths.index(max(lengths))
            longest = Span(span.epoch, start, start + 1)
    return longest, most_in_one, most


def _peek(loader: Any, span: Span) -> Batch:
    state = deepcopy(loader.state_dict()) if hasattr(loader, "state_dict") else None
    (batch,) = loader.read([span])
    if state is not None:
        loader.load_state_dict(state)
    return batch


def _run_forward(run: BaseRecipe, batch: Batch, tally: "_Tally") -> None:
    """It leaves no trace, and keeps nothing for a backward pass."""
    buffers = {buffer: buffer.clone() for buffer in run.model.buffers()}
    with ExitStack() as stack:
        for context in (run.generators.preserved(), recomputation_paused(), run.mesh.autocast()):
            stack.enter_context(context)
        for block in tally.indices:
            stack.enter_context(block.register_forward_pre_hook(tally.enter))
            stack.enter_context(block.register_forward_hook(tally.leave))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(tally.count, lambda nothing: nothing))
        inputs, target = tree_map_only(Tensor, lambda part: part.to(run.mesh.device), run.objective.prepare(batch))
        run.objective.loss(run.model(**inputs), target)
    with torch.no_grad():
        for buffer, value in buffers.items():
            buffer.copy_(value)


class _Tally:
    """Bytes by block. The last entry of `saved` and `largest` is for the rest of the model."""

    def __init__(self, blocks: Sequence[nn.Module], known: Iterable[Tensor]) -> None:
        self.indices = {block: index for index, block in enumerate(blocks)}
        self.current = -1
        self.inputs = [0] * len(blocks)
        self.saved = [0] * (len(blocks) + 1)
        self.largest = [0] * (len(blocks) + 1)
        self.seen = WeakSet(tensor.untyped_storage() for tensor in known if _is_plain(tensor))

    def enter(self, block: nn.Module, args: Any) -> None:
        self.current = self.indices[block]
        self.inputs[self.current] += sum(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, Tensor))

    def leave(self, block: nn.Module, args: Any, output: Any) -> None:
        self.current = -1

    def count(self, tensor: Tensor) -> None:
        if _is_plain(tensor) and (storage := tensor.untyped_storage()) not in self.seen:
            self.seen.add(storage)
            self.saved[self.current] += storage.nbytes()
            self.largest[self.current] = max(self.largest[self.current], storage.nbytes())


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_sparse
