"""A KV cache that rows can join and leave, and that grows in place.

The model sees one of transformers' own caches, for a batch that is padded on the left. So it keeps its own attention,
with whatever window, sinks or position bias that has. Importing this module imports transformers.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from recipe_components.lm.decoding.cpu_kernels import CachedKeys

# Any other kind of layer, such as a compressed one, holds more than this module knows how to move.
_KNOWN_LAYERS = (
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "DummyLayer",
)
_STATES = ("conv_states", "recurrent_states")
# The cache is copied once in this many steps.
SPARE_TOKENS = 64


class Past(NamedTuple):
    """What the tokens of one row have left in a cache. Each tensor is a batch of one.

    Attributes:
        attention: The keys and the values, by layer.
        states: Those of recurrent layers, by layer, kind and number.
    """

    length: int = 0
    attention: dict[int, list[Tensor]] = {}  # noqa: RUF012
    states: dict[tuple[int, str, int], Tensor] = {}  # noqa: RUF012


class RowSize(NamedTuple):
    """The bytes of a row's recurrent states, and for each attention layer those of a token and its sliding window."""

    states: int
    layers: list[tuple[int, int | None]]

    def at(self, length: int) -> int:
        return self.states + sum(size * (min(length, window or length) + SPARE_TOKENS) for size, window in self.layers)


class _Buffers:
    """One layer's keys and values. Every row ends at the column `end`, and the last `width` columns are in use."""

    def __init__(self, window: int | None, most_rows: int, spare: int) -> None:
        self.window, self.most_rows, self.spare = window, most_rows, spare
        self.tensors: list[Tensor] = []
        self.rows = self.width = self.end = 0

    def needed_of(self, length: int) -> int:
        return min(length, self.window - 1) if self.window else length

    def last(self, width: int, skipped: int = 0) -> list[Tensor]:
        return [own[: self.rows, ..., self.end - skipped - width : self.end - skipped, :] for own in self.tensors]

    def make_room(self, like: Sequence[Tensor], rows: int, width: int, ahead: int = 0) -> None:
        has_rows = self.tensors and rows <= len(self.tensors[0])
        if not (has_rows and width <= self.end <= self.tensors[0].shape[-2] - ahead):
            earlier, columns = self.last(kept := min(self.width, width)), width + ahead + self.spare
            slots = max(rows, min(rows + rows // 4, self.most_rows))
            # Zeros, because a masked value is still multiplied by its weight of zero.
            self.tensors = [own.new_zeros(slots, *own.shape[1:-2], columns, own.shape[-1]) for own in like]
            for own, values in zip(self.tensors, earlier, strict=False):
                own[: self.rows, ..., width - kept : width, :] = values
            self.end = width
        self.rows, self.width = rows, width

    def append(self, new: Sequence[Tensor]) -> list[Tensor]:
        """Return all that the new tokens can see."""
        count = new[0].shape[-2]
        self.make_room(new, len(new[0]), self.width, count)
        self.end += count
        for own, values in zip(self.last(count), new, strict=True):
            own.copy_(values)
        visible, self.width = self.last(self.width + count), self.needed_of(self.width + count)
        return visible

    def put(self, row: int, past: Sequence[Tensor]) -> None:
        for own in self.tensors:
            own[row].zero_()
        for own, values in zip(self.tensors, past, strict=False):
            own[row : row + 1, ..., self.end - values.shape[-2] : self.end, :] = values


class RowCache(DynamicCache):
    """After each call of the model with it, call `advance`.

    Attributes:
        lengths: How many tokens each row has in it.
    """

    def __init__(self, config: Any, most_rows: int = 0, spare: int = 0, uses_cpu_kernels: bool = False) -> None:
        super().__init__(config=config)
        if unknown := {type(layer).__name__ for layer in self.layers}.difference(_KNOWN_LAYERS):
            raise NotImplementedError(f"its cache has a {min(unknown)}")
        self.lengths: list[int] = []
        self.uses_cpu_kernels = uses_cpu_kernels
        self.buffers = [_Buffers(vars(own).get("sliding_window"), most_rows, spare) for own in self.layers]

    @property
    def is_recurrent(self) -> bool:
        return any(_STATES[0] in vars(layer) for layer in self.layers)

    @property
    def has_attention(self) -> bool:
        return any("keys" in vars(layer) and type(layer).__name__ != "DummyLayer" for layer in self.layers)

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        keys, values = self.buffers[layer_idx].append([key_states, value_states])
        self._show(layer_idx, max(self.lengths) + key_states.shape[-2])
        return keys.as_subclass(CachedKeys) if self.uses_cpu_kernels else keys, values

    def advance(self, count: int) -> None:
        self.lengths = [length + count for length in self.lengths]

    def add(self, pasts: Sequence[Past]) -> None:
        """Add rows at the end. A row with no past has states of zero."""
        first = len(self.lengths)
        self.lengths += [past.length for past in pasts]
        for layer, buffers in enumerate(self.buffers):
            if like := next((past.attention[layer] for past in pasts if layer in past.attention), buffers.tensors):
                buffers.make_room(like, len(self.lengths), buffers.needed_of(max(self.lengths)))
                for row, past in enumerate(pasts, first):
                    buffers.put(row, past.attention.get(layer, ()))
                self._show(layer, max(self.lengths))
        held = dict(self._states())
        for key, state in (held | {key: own for past in pasts for key, own in past.states.items()}).items():
            zeros = torch.zeros_like(state[:1])
            earlier = held.get(key, zeros.expand(first, *zeros.shape[1:]))
            self._set_state(key, torch.cat([earlier, *(past.states.get(key, zeros) for past in pasts)]))

    def remove(self, row: int) -> None:
        """The last row takes its place. One row at least must stay."""
        self.lengths[row] = self.lengths[-1]
        del self.lengths[-1]
        last = len(self.lengths)
        for layer, buffers in enumerate(self.buffers):
            for own in buffers.tensors if row != last else ():
                own[row] = own[last]
            if buffers.tensors:
                buffers.rows, buffers.width = last, buffers.needed_of(max(self.lengths))
                self._show(layer, max(self.lengths))
        for key, state in list(self._states()):
            state[row] = state[last]
            self._set_state(key, state[:last])

    def past_of(self, row: int, padding: int = 0) -> Past:
        """Return views of a row, without the `padding` that the last call had after its tokens."""
        length, own = self.lengths[row] - padding, slice(row, row + 1)
        attention = {
            layer: [part[own] for part in buffers.last(buffers.needed_of(length), padding)]
            for layer, buffers in enumerate(self.buffers)
            if buffers.tensors
        }
        return Past(length, attention, {key: state[own] for key, state in self._states()})

    def row_size(self) -> RowSize:
        layers = [(sum(part[0, ..., 0, :].nbytes for part in own.tensors), own.window) for own in self.buffers]
        return RowSize(sum(state[0].nbytes for _, state in self._states()), layers)

    def _show(self, index: int, length: int) -> None:
        """Leave the stock layer as its own `update` would, since masks are sized by it."""
        layer, buffers = self.layers[index], self.buffers[index]
        (layer.keys, layer.values), layer.is_initialized = buffers.last(buffers.width), True
        if buffers.window:
            layer.cumulative_length = length

    def _states(self) -> Iterator[tuple[tuple[int, str, int], Tensor]]:
        for index, layer in enumerate(self.layers):
            for kind in _STATES:
                states = vars(layer).get(kind, {})
                yield from (((index, kind, number), own) for number, own in states.items() if own is not None)

    def _set_state(self, key: tuple[int, str, int], state: Tensor) -> None:
        index, kind, number = key
        layer = self.layers[index]
        if vars(layer)[kind][number] is None:
            (self.update_conv_state if kind == "conv_states" else self.update_recurrent_state)(state, index, number)
        vars(layer)[kind][number] = state
        layer.cumulative_length_linear.fill_(max(self.lengths))
