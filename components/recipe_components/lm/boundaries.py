"""Tells modules deep in a model where the examples of the current call stand, also when a block is recomputed."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from recipe_components.lm.batches import TokenBatch
from recipe_components.lm.layout import Layout
from recipe_components.models.blocks import find_blocks
from recipe_components.models.passes import keep_per_pass
from recipe_components.models.recompute import Recomputed
from recipe_engine import OptionError

# The keyword under which a model is given `Places`.
EXAMPLE_PLACES = "example_places"
_CARRIED = "example_boundaries"


class Places:
    """Where the examples stand among a model's inputs, if they share no token.

    Attributes:
        tokens: All tokens of each example, also the last ones that were left out.
        paths: Where each example's tokens stand, counted through all rows.
        shape: The number of rows, and their width.
        own: Under context parallelism, the positions that this rank has. Those past the row's end are padding.
    """

    def __init__(self, batch: TokenBatch, inputs: dict[str, Any]) -> None:
        self.shape = inputs["input_ids"].shape
        self.own: Tensor | None = None
        grid, mask = torch.arange(self.shape.numel()).view(self.shape), batch.get("attention_mask")
        if lengths := batch.get("example_lengths"):
            self.tokens = list(batch["input_ids"][0].split(lengths))
            if layout := inputs.get("example_layout"):
                self.paths = [grid[0, segment.start : segment.stop] for segment in layout.segments]
            elif len(grid) < len(lengths):
                self.paths = list(grid[0].split(lengths))
            else:
                self.paths = [row[:length] for row, length in zip(grid, lengths, strict=True)]
        elif mask is not None and mask.shape == self.shape:
            self.tokens = [row[own.bool()] for row, own in zip(batch["input_ids"], mask, strict=True)]
            self.paths = [row[own.bool().cpu()] for row, own in zip(grid, mask, strict=True)]
        else:
            self.tokens, self.paths = list(batch["input_ids"]), list(grid)


class Boundaries:
    """Holds the `layout` and the `places` that the model was called with, for as long as the call lasts.

    Many models do not hand their keywords on to every module, so those cannot carry them.
    """

    def __init__(self, model: nn.Module) -> None:
        self.layout: Layout | None = None
        self.places: Places | None = None
        keep_per_pass(self, "layout", "places")
        self.carriers: WeakSet[nn.Module] = WeakSet()
        model.register_forward_pre_hook(self._begin, with_kwargs=True)
        model.register_forward_hook(self._end, always_call=True)

    def _begin(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.layout, self.places = kwargs.get("example_layout"), kwargs.pop(EXAMPLE_PLACES, None)

    def _end(self, model: nn.Module, args: Any, output: Any) -> None:
        self.layout = self.places = None

    def carry_to(self, readers: Collection[nn.Module], model: nn.Module) -> None:
        """Make the boundaries an argument of whatever may be recomputed around these modules.

        By the time of a backward pass the model may have been called again, as it is in a pipeline.
        """
        recomputed = [module for module in model.modules() if isinstance(module.forward, Recomputed)]
        for module in (*blocks_of(model), *recomputed):  # Swap may yet choose to recompute any block.
            if module not in self.carriers and any(own in readers for own in module.modules() if own is not module):
                self.carriers.add(module)
                module.register_forward_pre_hook(self._hand_in, with_kwargs=True)
                holder: Any = module.forward if isinstance(module.forward, Recomputed) else module
                holder.forward = partial(self._within, holder.forward)

    def _hand_in(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        # transformers' own gradient checkpointing runs this hook again, after the model's call has ended.
        kwargs[_CARRIED] = kwargs.get("example_layout", self.layout), self.places

    def _within(self, usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = self.layout, self.places
        self.layout, self.places = kwargs.pop(_CARRIED, before)
        try:
            return usual(*args, **kwargs)
        finally:
            self.layout, self.places = before


_by_model: WeakKeyDictionary[nn.Module, Boundaries] = WeakKeyDictionary()


def boundaries_of(model: nn.Module) -> Boundaries:
    if model not in _by_model:
        _by_model[model] = Boundaries(model)
    return _by_model[model]


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the model's repeated blocks, of which it need not have any."""
    with suppress(OptionError):
        return list(find_blocks(model).values())
    return []
