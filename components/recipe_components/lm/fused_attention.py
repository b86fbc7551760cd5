"""Attention within each example of a row, by whichever of torch's fused kernels the device has for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from recipe_components.kernels.fusion import can_fuse
from recipe_components.lm.blockwise_attention import Rule, blockwise_attention
from recipe_components.lm.flex_attention import flex_attention
from recipe_components.lm.layout import Layout, Segment
from recipe_components.trials import Trial, drawn, passes

# It takes (heads, tokens, width) and the keys and values of `layout.paths`, and gives (tokens, heads, width).
Kernel = Callable[[Tensor, Tensor, Tensor, Layout, Rule], Tensor]

# In the memory-efficient kernel's numbering: causal, with the last query on the last key.
_CAUSAL_FROM_THE_END = 2
_ROUND = 256


def kernel_for(query: Tensor, value: Tensor, layout: Layout, rule: Rule) -> Kernel:
    """Choose by the shapes alone, so that a block that is run again, or a resumed run, makes the same choice."""
    if query.is_cpu:
        return blockwise_attention
    width, is_windowed = query.shape[-1], _window_of(layout, rule) is not None
    is_usual = width == value.shape[-1] <= 256 and width % 8 == 0 and not rule.dropout
    if rule.softcap:
        choices = [(flex_attention, FLEX)] * (is_usual and width >= 16)
    else:
        choices = [(stacked_attention, STACKED)] * (is_usual and _is_stack(layout) and not is_windowed)
        choices += [(flash_attention, FLASH), (efficient_attention, EFFICIENT)] * is_usual
        choices += [(attention_by_example, BY_EXAMPLE)]
    return next((own for own, trial in choices if passes(trial, query.device, query.dtype)), blockwise_attention)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Keep torch's attention from cuDNN, which takes tens of milliseconds to plan for each new length."""
    is_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(is_enabled)


def _longest(layout: Layout) -> int:
    return max(segment.example_length for segment in layout.segments)


def _window_of(layout: Layout, rule: Rule) -> int | None:
    return rule.window if rule.window is not None and rule.window < _longest(layout) else None


def _is_stack(layout: Layout) -> bool:
    """Only for rows that were cut at a round length, less a last token, since cuDNN plans anew for every shape."""
    length, *others = {segment.example_length for segment in layout.segments}
    return not (layout.shares_tokens or others) and (length + 1) % _ROUND < 2


def stacked_attention(query: Tensor, key: Tensor, value: Tensor, layout: Layout, rule: Rule) -> Tensor:
    """Examples of one length are a plain batch, for which torch may choose cuDNN."""
    query, key, value = (part.unflatten(1, (len(layout.segments), -1)).transpose(0, 1) for part in (query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=rule.scale, enable_gqa=True)
    return output.transpose(1, 2).flatten(0, 1)


def flash_attention(query: Tensor, key: Tensor, value: Tensor, layout: Layout, rule: Rule) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"scale": rule.scale, "window_size": ((_window_of(layout, rule) or 0) - 1, 0)}
    if "enable_gqa" in varlen_attn.__kwdefaults__:  # type: ignore[operator]  # torch 2.11 takes shared heads unasked.
        options["enable_gqa"] = True
    parts = (part.transpose(0, 1).contiguous() for part in (query, key, value))
    return varlen_attn(*parts, *layout.boundaries, *[_longest(layout)] * 2, **options)  # type: ignore[return-value,arg-type]


def efficient_attention(query: Tensor, key: Tensor, value: Tensor, layout: Layout, rule: Rule) -> Tensor:
    """The memory-efficient kernel also serves fp32, and cards from before Ampere."""
    parts = (part.transpose(0, 1).contiguous()[None] for part in (query, *_for_each_head(query, key, value)))
    return _Efficient.apply(*parts, layout, rule)[0]


class _Efficient(torch.autograd.Function):
    """torch's own derivative of this operator forgets the window."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, layout: Layout, rule: Rule) -> Tensor:
        ctx.sizes = *layout.boundaries, *[_longest(layout)] * 2
        ctx.options = {"scale": rule.scale, "window_size": _window_of(layout, rule)}
        output, log_sum, *ctx.seeds, _, _ = torch.ops.aten._efficient_attention_forward(
            query, key, value, None, *ctx.sizes, 0.0, _CAUSAL_FROM_THE_END, True, **ctx.options
        )
        ctx.save_for_backward(query, key, value, output, log_sum)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *parts, output, log_sum = ctx.saved_tensors
        rest = *ctx.sizes, log_sum, 0.0, *ctx.seeds, _CAUSAL_FROM_THE_END, False
        found = torch.ops.aten._efficient_attention_backward(gradient, *parts, None, output, *rest, **ctx.options)
        return *found[:3], None, None


@without_cudnn()
def attention_by_example(query: Tensor, key: Tensor, value: Tensor, layout: Layout, rule: Rule) -> Tensor:
    """One call of torch's attention for each example serves dropout, unusual widths and MPS."""
    queries = query.split([segment.stop - segment.start for segment in layout.segments], 1)
    lengths = [segment.example_length for segment in layout.segments]
    keys, values = (part.split(lengths, 1) for part in _for_each_head(query, key, value))
    outputs = []
    for segment, *parts in zip(layout.segments, queries, keys, values, strict=True):
        mask, window = None, rule.window or segment.example_length
        if segment.shared or window < segment.example_length:
            mask = torch.ones(parts[0].shape[1], segment.example_length, dtype=torch.bool, device=query.device)
            mask = mask.tril_(segment.shared).triu_(segment.shared - window + 1)
        own = [part[None] for part in parts]
        output = F.scaled_dot_product_attention(*own, mask, rule.dropout, is_causal=mask is None, scale=rule.scale)  # type: ignore[call-arg,misc]
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _for_each_head(query: Tensor, *shared: Tensor) -> list[Tensor]:
    return [part[:, None].expand(-1, len(query) // len(part), -1, -1).flatten(0, 1) for part in shared]


def _trial(name: str, kernel: Kernel, suits: Callable[..., bool], rules: list[Rule], segments: list[Segment]) -> Trial:
    def inputs(device: torch.device, dtype: torch.dtype) -> list[Any]:
        keys = sum(segment.example_length for segment in segments)
        parts = drawn([(segments[-1].stop, 6, 64), (keys, 3, 64), (keys, 3, 64)], device, dtype)
        layout = Layout(segments, torch.arange(keys, device=device))
        return [*(part.transpose(0, 1).requires_grad_() for part in parts), layout]

    def under_each_rule(function: Kernel, *arguments: Any) -> list[Tensor]:
        return [function(*arguments, rule) for rule in rules]  # type: ignore[call-arg]

    return Trial(name, partial(under_each_rule, kernel), partial(under_each_rule, blockwise_attention), inputs, suits)


def _has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype is not torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8


_RULES = [Rule(0.15), Rule(0.15, window=70)]
_CAPPED = [replace(rule, softcap=2.0) for rule in _RULES]
_MIXED = [Segment(0, 300, 0), Segment(300, 410, 90), Segment(410, 411, 0)]
STACKED = _trial(
    "batched attention", stacked_attention, _has_flash, _RULES[:1], [Segment(0, 99, 0), Segment(99, 198, 0)]
)
FLASH = _trial("flash attention", flash_attention, _has_flash, _RULES, _MIXED)
EFFICIENT = _trial("memory-efficient attention", efficient_attention, lambda own, _: own.type == "cuda", _RULES, _MIXED)
BY_EXAMPLE = _trial("attention by example", attention_by_example, lambda own, _: own.type != "cpu", _RULES, _MIXED)
FLEX = _trial("FlexAttention", flex_attention, can_fuse, _CAPPED, _MIXED)
