"""Causal attention within each example of a row, a block of queries at a time.

A block meets only the keys that it can see, so there is no mask the size of the row, and little work above the
diagonal. On a CPU, torch's fused kernel skips none of that work below 512 tokens.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recipe_components.lm.layout import Layout
from recipe_components.models.matmul import dtype_for_batches

# Query heads that share their keys count as separate rows.
_ROWS_PER_BLOCK = {"cpu": 256}
_ROWS_PER_BLOCK_ELSEWHERE = 2048
# Up to this many keys, a block's probabilities are kept for the backward pass. Beyond, they are computed again.
_MOST_KEYS_KEPT = 512


@dataclass(frozen=True)
class Rule:
    """What a layer asks of attention. A query sees the last `window` keys, its own included."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


class _Block(NamedTuple):
    tokens: slice
    rows: slice
    keys: slice

    @property
    def size(self) -> int:
        return self.tokens.stop - self.tokens.start


def blockwise_attention(query: Tensor, key: Tensor, value: Tensor, layout: Layout, rule: Rule) -> Tensor:
    """Attend (heads, tokens, width) to the keys and values of `layout.paths`, giving (tokens, heads, width)."""
    parts = (part.to(dtype_for_batches(part)) for part in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        return _Attention.apply(*parts, layout, rule).to(value.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, layout: Layout, rule: Rule) -> Tensor:
        group = len(query) // len(key)
        query, key, value = _grouped(query.transpose(0, 1), len(key)), key.contiguous(), value.contiguous()
        ctx.rule, ctx.group = rule, group
        ctx.blocks = list(_blocks(layout, rule.window, group, query.device))
        output, kept = value.new_empty(query.shape[1] // group, len(key), group, value.shape[2]), []
        for block in ctx.blocks:
            weights, slope = _weights(query[:, block.rows], key[:, block.keys], block.size, rule)
            survives = torch.rand_like(weights) >= rule.dropout if rule.dropout else None
            _put(output, block, torch.bmm(_dropped(weights, survives, rule).to(value.dtype), value[:, block.keys]))
            is_kept = any(ctx.needs_input_grad) and weights.shape[2] <= _MOST_KEYS_KEPT
            kept += [weights, slope, survives] if is_kept else [None, None, survives]
        ctx.save_for_backward(query, key, value, *kept)
        return output.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        to_query = query.new_empty(len(gradient), len(key), ctx.group, query.shape[2])
        rule, gradient = ctx.rule, _grouped(gradient, len(key))
        to_key, to_value = (torch.zeros_like(part, dtype=torch.float32) for part in (key, value))
        for index, block in enumerate(ctx.blocks):
            queries, keys, arriving = query[:, block.rows], key[:, block.keys], gradient[:, block.rows]
            weights, slope, survives = kept[3 * index : 3 * index + 3]
            if weights is None:
                weights, slope = _weights(queries, keys, block.size, rule)
            to_value[:, block.keys].add_(torch.bmm(_dropped(weights, survives, rule).to(value.dtype).mT, arriving))
            to_weights = _dropped(torch.bmm(arriving, value[:, block.keys].mT).float(), survives, rule)
            to_scores = torch.ops.aten._softmax_backward_data(to_weights, weights, 2, weights.dtype)
            to_scores = (to_scores if slope is None else to_scores.mul_(slope)).to(query.dtype)
            _put(to_query, block, torch.bmm(to_scores, keys).mul_(rule.scale))
            to_key[:, block.keys].add_(torch.bmm(to_scores.mT, queries), alpha=rule.scale)
        return to_query.flatten(1, 2).transpose(0, 1), to_key.to(key.dtype), to_value.to(value.dtype), None, None


def _blocks(layout: Layout, window: int | None, group: int, device: torch.device) -> Iterator[_Block]:
    most = max(_ROWS_PER_BLOCK.get(device.type, _ROWS_PER_BLOCK_ELSEWHERE) // group, 16)
    first_key = 0
    for segment in layout.segments:
        length = segment.stop - segment.start
        size = math.ceil(length / math.ceil(length / most))
        for start in range(0, length, size):
            stop = min(start + size, length)
            oldest = max(segment.shared + start - window + 1, 0) if window else 0
            tokens = slice(segment.start + start, segment.start + stop)
            rows = slice(tokens.start * group, tokens.stop * group)
            yield _Block(tokens, rows, slice(first_key + oldest, first_key + segment.shared + stop))
        first_key += segment.example_length


def _weights(queries: Tensor, keys: Tensor, size: int, rule: Rule) -> tuple[Tensor, Tensor | None]:
    """The probabilities, and the soft cap's derivative. The last `size` keys are the queries' own."""
    # MPS lets a NaN in the memory through, even with a beta of 0 (pytorch/pytorch#187521).
    scores = (queries.new_zeros if queries.is_mps else queries.new_empty)(*queries.shape[:2], keys.shape[1])
    scores = scores.baddbmm_(queries, keys.mT, beta=0, alpha=rule.scale).float()
    slope = None
    if rule.softcap:
        slope = 1 - scores.div_(rule.softcap).tanh_().square()
        scores *= rule.softcap
    by_query = scores.view(len(scores), size, -1, keys.shape[1])
    by_query[..., -size:].add_(_future(size, scores.device))
    if rule.window and (too_old := keys.shape[1] - rule.window) > 0:
        by_query[..., :too_old].add_(scores.new_full((size, too_old), -math.inf).tril_(too_old - size)[:, None])
    return scores.softmax(2), slope


@lru_cache(maxsize=16)
def _future(size: int, device: torch.device) -> Tensor:
    return torch.full((size, size), -math.inf, device=device).triu_(1)[:, None]


def _dropped(weights: Tensor, survives: Tensor | None, rule: Rule) -> Tensor:
    return weights if survives is None else weights * survives / (1 - rule.dropout)


def _grouped(by_token: Tensor, key_heads: int) -> Tensor:
    """Turn (tokens, heads, width) into (key heads, tokens x group, width), so that one matmul serves a group."""
    return by_token.unflatten(1, (key_heads, -1)).transpose(0, 1).flatten(1, 2)


def _put(by_token: Tensor, block: _Block, grouped: Tensor) -> None:
    by_token[block.tokens] = grouped.unflatten(1, (block.size, -1)).transpose(0, 1)
