"""Works out the memory that gradients take on their way to the store."""

from collections import Counter
from collections.abc import Collection, Sequence, Set
from dataclasses import replace

import torch
from torch import Tensor

from recipe_components.lm.chunked_loss import tiling_on
from recipe_components.storage.tensor_files import PIECE_ELEMENTS
from recipe_components.swap.plan import Costs
from recipe_engine import BaseRecipe
from recipe_engine.abilities import SizesMemory

# A tile of the head, of the sum, of two terms and of the gradient that was there, and two on their way to the store.
_TILES_AT_ONCE = 7


def with_gradients(
    costs: Costs, run: BaseRecipe, device: torch.device, by_block: Sequence[Collection[Tensor]], swapped: Set[Tensor]
) -> Costs:
    """Add the gradients that are in memory on their way. Of `swapped`, a table's comes in tiles."""
    uses = Counter(own for _, own in run.model.named_parameters(remove_duplicate=False) if own.requires_grad)
    in_blocks = [[own.nbytes for own in block if own.requires_grad] for block in by_block]
    others = set(uses).difference(*by_block)
    has_tiled_head = isinstance(run.objective, SizesMemory) and run.objective.working_bytes(1) > 0
    tables = others & swapped if has_tiled_head else set()
    tiles = [max(tiling_on(device).rows * own.shape[1], PIECE_ELEMENTS) * _TILES_AT_ONCE * 4 for own in tables]
    # A head's gradient waits through the backward pass for that of the embedding that it is tied to.
    outside = max((2 * own.nbytes for own in others - tables), default=0)
    outside = max([outside, *(min(2 * own.nbytes, nbytes) for own, nbytes in zip(tables, tiles, strict=True))])
    return replace(
        costs,
        gradients=outside + 2 * max((nbytes for block in in_blocks for nbytes in block), default=0),
        block_gradients=max(map(sum, in_blocks), default=0),
        waiting_gradients=sum(own.nbytes for own in others - tables if uses[own] > 1),
    )
