"""Activation checkpointing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from recipe_components.models.blocks import find_blocks, outermost
from recipe_components.models.names import select
from recipe_components.traits import RECOMPUTED, SWAPPED
from recipe_engine import Purpose, Stage, Transform, Void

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
    void_options = (
        Void(
            "every",
            when=lambda options, recipe: (
                recipe.options_of(SWAPPED).get("offload_activations") and not options["modules"]
            ),
            reason="under swap.offload_activations, which recomputes every block. Remove one of the two.",
        ),
    )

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
    """A forward function that runs again in the backward pass.

    Args:
        is_pausable: A memory plan may do without it, and so has to measure what would be kept then.
    """

    def __init__(self, forward: Callable[..., Any], is_pausable: bool = True) -> None:
        self.forward, self.is_pausable = forward, is_pausable

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or (self.is_pausable and _is_paused.get()):
            return self.forward(*args, **kwargs)
        # Only positional arguments tell `checkpoint` whose random state to keep, and only those that are tensors reach
        # the hooks on saved tensors. Containers are not taken apart, since a block may write to one for a later block.
        count, names = len(args), [name for name, item in kwargs.items() if isinstance(item, Tensor)]
        others = {name: item for name, item in kwargs.items() if name not in names}

        def run(keywords: dict[str, Any], *values: Any) -> Any:
            return self.forward(*values[:count], **dict(zip(names, values[count:], strict=True)), **keywords)

        values = *args, *(kwargs[name] for name in names)
        # torch's `checkpoint` restores the random state of every device but a Mac's, where dropout would draw anew.
        is_mps = any(isinstance(item, Tensor) and item.is_mps for item in values)
        contexts = (lambda: (nullcontext(), _SameDraws())) if is_mps else noop_context_fn
        return checkpoint(run, others, *values, use_reentrant=False, context_fn=contexts)


class _SameDraws:
    """Each time that it is entered, MPS draws the random numbers that were next when it was made."""

    def __init__(self) -> None:
        self.state = torch.mps.get_rng_state()

    def __enter__(self) -> None:
        self.outer_state = torch.mps.get_rng_state()
        torch.mps.set_rng_state(self.state)

    def __exit__(self, *error: object) -> None:
        torch.mps.set_rng_state(self.outer_state)


@contextmanager
def recomputation_paused() -> Iterator[None]:
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)
