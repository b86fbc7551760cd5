"""Takes a long row through an MLP in tiles of tokens, so that its wide activations are never there whole."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from recipe_components.models.blocks import has_hooks
from recipe_components.models.recompute import Recomputed

# No less than `local_batch_size: auto` puts in a micro-batch, so that only long rows and sizes set by hand are tiled.
TILE_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 16384}
# The layers of the MLPs in transformers that are known to treat each token alone.
_LAYERS = (
    {"gate_proj", "up_proj", "down_proj"},
    {"gate_up_proj", "down_proj"},
    {"up_proj", "down_proj"},
    {"fc1", "fc2"},
    {"c_fc", "c_proj"},
    {"dense_h_to_4h", "dense_4h_to_h"},
)


@dataclass
class MLPTiles:
    """The tiles are the same with swap and without, since they set the order in which a weight's gradient is summed.

    Attributes:
        may_recompute: From the first long row on, each tile is run again in the backward pass. Short rows then are
            too, or they could need more than the long one that a memory plan has measured.
    """

    tokens: int
    may_recompute: bool
    is_on: bool = True
    has_seen_long_row: bool = False

    def install(self, module: nn.Module) -> None:
        kind = type(module)
        layers = {name for name, own in module.named_children() if any(True for _ in own.parameters())}
        if kind.__module__.startswith("transformers.") and kind.__name__.endswith("MLP") and layers in _LAYERS:
            module.forward = partial(self._forward, module, module.forward)

    def _forward(self, module: nn.Module, usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on or len(args) != 1 or kwargs:
            return usual(*args, **kwargs)
        (states,) = args
        count = math.ceil(states.shape[:-1].numel() / self.tokens)
        recomputes = self.may_recompute and (count > 1 or self.has_seen_long_row)
        # A hook on one of its layers expects one call, with the whole row.
        if not (count > 1 or recomputes) or any(has_hooks(own) for own in module.modules() if own is not module):
            return usual(states)
        self.has_seen_long_row = True
        run = Recomputed(usual, is_pausable=False) if recomputes else usual
        if count == 1:
            return run(states)
        tiles: list[Tensor] = [run(tile) for tile in states.reshape(1, -1, states.shape[-1]).chunk(count, dim=1)]
        return torch.cat(tiles, dim=1).view(*states.shape[:-1], -1)
