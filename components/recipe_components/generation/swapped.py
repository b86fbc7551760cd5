"""Keeps a swapped model as small while it generates as it was in training."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe_components.models.blocks import replaced_forward
from recipe_components.models.heap import treat_freed_memory
from recipe_components.models.tensor_files import PIECE_ELEMENTS
from recipe_components.swap import LayerSwap
from recipe_components.swap.stand_ins import Streamed
from recipe_engine.mesh import Mesh


@contextmanager
def heads_in_tiles(model: nn.Module) -> Iterator[None]:
    """A plain call would read a streamed head whole, and it is larger than any block."""
    with ExitStack() as stack:
        for layer in model.modules():
            if type(layer) is nn.Linear and isinstance(layer.weight, Streamed):
                stack.enter_context(replaced_forward(layer, partial(_product_in_tiles, layer)))
        yield


def _product_in_tiles(layer: nn.Linear, hidden: Tensor) -> Tensor:
    rows = max(PIECE_ELEMENTS // layer.in_features, 1)
    starts = range(0, layer.out_features, rows)
    logits = torch.cat([F.linear(hidden, layer.weight[start : start + rows]) for start in starts], -1)
    return logits if layer.bias is None else logits + layer.bias.to(logits.dtype)


@contextmanager
def window_open(swap: LayerSwap, mesh: Mesh) -> Iterator[None]:
    """What swap does at the start and the end of a run, for a model that is not trained."""
    prefetch, resident = swap.asked.prefetch, swap.resident
    tables = [source for _, source in swap.tables]
    keeps_tables = swap.asked.resident_embeddings
    if swap.memory is not None:
        # Weights get half of what is left. The rest is for the keys and values, which grow with the conversation.
        room = max(swap.memory - round(mesh.peak_memory_gib() * 2**30), 0) // 2
        sizes = [block.nbytes for block in swap.window.blocks]
        room -= sum(source.stored.nbytes for source in tables) * keeps_tables
        spare = max(room // max(*sizes, 1) - len(resident), 0)
        prefetch = min(prefetch, spare)
        # Every token needs every block, so each that stays saves a read for each token.
        resident |= set([index for index in range(len(sizes)) if index not in resident][: spare - prefetch])
    swap.window.arrange(prefetch, resident)
    for source in tables if keeps_tables else ():
        source.in_memory = source.read()
    try:
        yield
    finally:
        swap.window.drain()
        if swap.memory is not None:
            treat_freed_memory("usual")
