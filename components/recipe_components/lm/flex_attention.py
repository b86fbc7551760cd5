"""Soft-capped attention within each example, which of torch's fused kernels only FlexAttention can express."""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from recipe_components.kernels.fusion import Fused
from recipe_components.lm.blockwise_attention import Rule
from recipe_components.lm.layout import Layout, Segment
from recipe_engine.mesh import sent_to

_BLOCK = 128


def flex_attention(query: Tensor, key: Tensor, value: Tensor, layout: Layout, rule: Rule) -> Tensor:
    """Take what `blockwise_attention` takes."""
    from torch.nn.attention.flex_attention import BlockMask

    first, last, counts, blocks = _visible(tuple(layout.segments), rule.window, query.device)
    parts = [F.pad(part, (0, 0, 0, _padded(part.shape[1]) - part.shape[1]))[None] for part in (query, key, value)]

    def is_seen(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return (first[row] <= column) & (column <= last[row])

    mask = BlockMask.from_kv_blocks(counts, blocks, BLOCK_SIZE=_BLOCK, mask_mod=is_seen)
    # Numbers come as tensors, or each would be compiled in.
    factors = (query.new_full((), own, dtype=torch.float32) for own in (rule.scale, rule.softcap or 1.0))
    return _capped(*parts, mask, *factors)[0, :, : query.shape[1]].transpose(0, 1)


@Fused
def _capped(query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: Tensor, cap: Tensor) -> Any:
    from torch.nn.attention.flex_attention import flex_attention as attend

    return attend(query, key, value, lambda score, *_: cap * (score * scale / cap).tanh(), mask, 1.0, enable_gqa=True)


def _padded(length: int) -> int:
    """Whole blocks and at least two, since a part of one and a single one each need kernels of their own."""
    return max(-(-length // _BLOCK), 2) * _BLOCK


@lru_cache(maxsize=2)
def _visible(segments: tuple[Segment, ...], window: int | None, device: torch.device) -> list[Tensor]:
    """Return each query's first and last key, and for each block of queries how many blocks of keys, and which."""
    firsts, lasts, start = [], [], 0
    for segment in segments:
        lasts.append(torch.arange(start + segment.shared, start + segment.example_length))
        firsts.append((lasts[-1] - (window or segment.example_length) + 1).clamp(min=start))
        start += segment.example_length
    # The queries that pad see the last key, which adds no block.
    padding = 0, _padded(segments[-1].stop) - segments[-1].stop
    first, last = (F.pad(torch.cat(own), padding, value=start - 1) for own in (firsts, lasts))
    lowest, highest = first.view(-1, _BLOCK).amin(1) // _BLOCK, last.view(-1, _BLOCK).amax(1) // _BLOCK
    columns = _padded(start) // _BLOCK
    blocks = (lowest[:, None] + torch.arange(columns)) % columns
    return [sent_to(own.int(), device) for own in (first, last, (highest - lowest + 1)[None, None], blocks[None, None])]
