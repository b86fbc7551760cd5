"""Activation checkpointing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from recipe_components.models.blocks import find_blocks
from recipe_engine.protocols import Stage, Transform


class ActivationCheckpointing(Transform):
    """Keep only each block's input, and run the block again during the backward pass."""

    stage = Stage.RECOMPUTE

    def apply(self, model: nn.Module) -> nn.Module:
        for block in find_blocks(model).values():
            # Inside the module's call, so that names stay the same and hooks do not fire again on the second run.
            block.forward = partial(_recomputed, block.forward)
        return model


def _recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
