"""Keeps packed examples apart in state-space, linear attention and short convolution layers.

Such a mixer is a function of its input sequence alone, so it is given each example as a row of its own. transformers'
`seq_idx` and `cu_seq_lens_q` would do that only in GPU kernels from other packages, and never for a shared prefix.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from inspect import signature
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from recipe_components.lm.boundaries import Boundaries, blocks_of, boundaries_of
from recipe_components.lm.layout import Layout, Segment
from recipe_components.models.blocks import outermost
from recipe_engine.mesh import sent_to

# One more call of a mixer is taken to cost as much as this many tokens of padding.
_CALL_COST_ON_CPU = 32
_CALL_COST_ELSEWHERE = 2048

_separated: WeakSet[nn.Module] = WeakSet()


class _Rows(NamedTuple):
    """How a packed row is cut up, and put together again.

    Attributes:
        groups: For each call, which entry of the layout's `paths` stands at each place of its rows.
        back: Where each token of the packed row stands, counted through the rows of all calls.
    """

    groups: list[Tensor]
    back: Tensor


def find_mixers(model: nn.Module) -> list[nn.Module]:
    """Find the parts of blocks that have a convolution along the sequence, or are MiniMax's linear attention."""
    mixers = []
    for block in blocks_of(model):
        parts = dict(list(block.named_modules())[1:])
        mixers += [parts[name] for name in outermost([name for name, part in parts.items() if _is_mixer(part)])]
    return list(dict.fromkeys(mixers))


def _is_mixer(module: nn.Module) -> bool:
    layers = (getattr(child, "base_layer", child) for child in module.children())
    if not any(isinstance(layer, nn.Conv1d) for layer in layers):
        return type(module).__name__.endswith("LightningAttention")
    # A causal one keeps a state for decoding, which the convolutions of an audio encoder do not.
    return any("cache" in name or name == "past_key_values" for name in signature(type(module).forward).parameters)


def separate_examples(model: nn.Module, mixers: Sequence[nn.Module]) -> None:
    """Have the mixers keep the examples apart in each later call with an `example_layout`."""
    if fresh := [mixer for mixer in mixers if mixer not in _separated]:
        _separated.update(fresh)
        boundaries = boundaries_of(model)
        boundaries.carry_to(fresh, model)
        for mixer in fresh:
            mixer.forward = partial(_by_example, boundaries, mixer.forward)


@torch.compiler.disable(recursive=False)
def _by_example(boundaries: Boundaries, usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    layout: Layout | None = boundaries.layout
    kwargs.pop("example_layout", None)
    if layout is None or len(layout.segments) == 1:
        return usual(*args, **kwargs)
    rows = _rows_for(tuple(layout.segments), layout.paths.device)

    def cut(places: Tensor, item: Tensor) -> Tensor:
        is_along_row = _runs_along(item, (1, len(rows.back)))
        return item[0].index_select(0, places.flatten()).unflatten(0, places.shape) if is_along_row else item

    outputs = []
    for group in rows.groups:
        own_args, own_kwargs = tree_map_only(Tensor, partial(cut, layout.paths[group]), (args, kwargs))
        outputs.append(usual(*own_args, **own_kwargs))

    def joined(*parts: Tensor | None) -> Tensor | None:
        """Drop what does not run along the rows, such as the last recurrent state."""
        own = [part for part, at in zip(parts, rows.groups, strict=True) if _runs_along(part, at.shape)]
        return _put_back(own, rows.back) if len(own) == len(parts) else None

    return tree_map(joined, *outputs)


def _runs_along(item: Any, rows: Sequence[int]) -> bool:
    return isinstance(item, Tensor) and item.shape[:2] == rows


def _put_back(parts: Sequence[Any], back: Tensor) -> Tensor:
    return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, back)[None]


@torch.compiler.disable
@lru_cache(maxsize=1)
def _rows_for(segments: tuple[Segment, ...], device: torch.device) -> _Rows:
    lengths = torch.tensor([segment.example_length for segment in segments])
    starts, back = lengths.cumsum(0) - lengths, torch.empty(segments[-1].stop, dtype=torch.long)
    groups, used = [], 0
    for numbers in grouped(lengths.tolist(), _CALL_COST_ON_CPU if device.type == "cpu" else _CALL_COST_ELSEWHERE):
        width = int(lengths[numbers[0]])
        # A shorter example repeats its last token. Mixers are causal, so that changes nothing before it.
        groups.append(starts[numbers, None] + torch.arange(width).minimum(lengths[numbers, None] - 1))
        for segment in (segments[number] for number in numbers):
            back[segment.start : segment.stop] = used + torch.arange(segment.shared, segment.example_length)
            used += width
    return _Rows([sent_to(group, device) for group in groups], sent_to(back, device))


def grouped(lengths: Sequence[int], call_cost: int) -> list[list[int]]:
    """Group examples, the longest first. A new group begins wherever that saves more padding than its call costs."""
    groups: list[list[int]] = []
    for done, number in enumerate(sorted(range(len(lengths)), key=lambda number: -lengths[number])):
        if not groups or (lengths[groups[-1][0]] - lengths[number]) * (len(lengths) - done) > call_cost:
            groups.append([])
        groups[-1].append(number)
    return groups
