"""Tells the window when each block is about to be used."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from recipe_components.models.passes import wait_for_turn, way_back
from recipe_engine import TrainingError

Enter = Callable[[int, int], None]


def announce_blocks(blocks: Sequence[nn.Module], enter: Enter) -> None:
    """`enter` gets the block's index, and 1 in the forward pass or -1 in the backward pass."""
    for index, block in enumerate(blocks):
        block.register_forward_pre_hook(partial(_before_forward, enter, index), prepend=True)
        block.register_forward_hook(partial(_after_forward, enter, index), with_kwargs=True)


def _before_forward(enter: Enter, index: int, block: nn.Module, args: Any) -> None:
    wait_for_turn(index)
    enter(index, 1)


def _before_backward(enter: Enter, index: int, back_to_pass: Callable[[], None], gradient: Tensor) -> None:
    back_to_pass()
    enter(index, -1)


def _after_forward(enter: Enter, index: int, block: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    outputs = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    if not outputs and torch.is_grad_enabled():
        raise TrainingError(
            f"swap: {type(block).__name__} returns a {type(output).__name__}, in which no tensor can be found to tell "
            "when its backward pass begins. Return tensors, or tuples, lists or dicts of them."
        )
    # Hooks on tensors, because recomputation runs a block again without firing its module hooks. An input that is
    # handed through gets its gradient during an earlier block's turn, so it must not call this one back.
    inputs = {id(leaf) for leaf in tree_leaves((args, kwargs))}
    for leaf in outputs:
        if leaf.grad_fn is not None and id(leaf) not in inputs:
            leaf.register_hook(partial(_before_backward, enter, index, way_back()))
