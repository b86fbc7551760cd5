"""Activation checkpointing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from recipe_components.models.blocks import find_blocks, outermost
from recipe_components.models.names import select
from recipe_components.traits import RECOMPUTED
from recipe_engine import Purpose, Stage, Transform

_is_paused = ContextVar("is_recomputation_paused", default=False)


class ActivationCheckpointing(Transform):
    """Keep only a block's input, and run the block again during the backward pass.

    Args:
        every: Do so for only one block in this many, starting with the first.
        modules: Patterns for the parts of a block to run again, such as `mlp`. By default, the whole block.
    """

    stage = Stage.RECOMPUTE
    purposes = (Purpose.TRAIN, Purpose.MEASURE)
    provides = (RECOMPUTED,)

    def __init__(
        self, every: PositiveInt = 1, modules: Annotated[list[str], Field(min_length=1)] | None = None
    ) -> None:
        self.every = every
        self.modules = modules

    def apply(self, model: nn.Module) -> nn.Module:
        chosen = dict(list(find_blocks(model).items())[:: self.every])
        if self.modules:
            parts = {name: part for at, block in chosen.items() for name, part in block.named_modules(prefix=at)}
            chosen = {name: parts[name] for name in outermost(select(self.modules, parts, "modules"))}
        for module in chosen.values():
            # Inside the module's call, so that names stay the same and hooks do not fire again on the second run.
            module.forward = Recomputed(module.forward)
        return model


class Recomputed:
    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or _is_paused.get():
            return self.forward(*args, **kwargs)
        # Only positional arguments tell `checkpoint` whose random state to keep, and only those that are tensors reach
        # the hooks on saved tensors. Containers are not taken apart, since a block may write to one for a later block.
        count, names = len(args), [name for name, item in kwargs.items() if isinstance(item, Tensor)]
        others = {name: item for name, item in kwargs.items() if name not in names}

        def run(keywords: dict[str, Any], *values: Any) -> Any:
            return self.forward(*values[:count], **dict(zip(names, values[count:], strict=True)), **keywords)

        return checkpoint(run, others, *args, *(kwargs[name] for name in names), use_reentrant=False)


@contextmanager
def recomputation_paused() -> Iterator[None]:
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)
