"""Spares attention on a CPU the padding of short rows, which it would read from memory like any token."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# One more call of attention takes about as long as reading this much.
_CALL_BYTES = 2**18


class _Run(NamedTuple):
    """Neighbouring rows, of which none has more than `length` tokens."""

    start: int
    stop: int
    length: int


class _PaddedKeys(Tensor):
    """torch's attention takes these one run of rows at a time. To any other operation they are a plain tensor."""

    runs: Sequence[_Run]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        others = dict(kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            if func is not F.scaled_dot_product_attention or not _is_masked_by_row(args, others.get("attn_mask")):
                return func(*args, **others)
            (query, keys, values), mask, parts = args, others.pop("attn_mask"), []
            for start, stop, length in keys.runs:
                own = (part[start:stop, :, -length:] for part in (keys, values))
                parts.append(func(query[start:stop], *own, mask[start:stop, ..., -length:], **others))
            return torch.cat(parts)


def _is_masked_by_row(args: Sequence[Any], mask: Tensor | None) -> bool:
    if len(args) != 3 or mask is None or not isinstance(keys := args[1], _PaddedKeys):
        return False
    return mask.ndim == keys.ndim == 4 and (len(mask), mask.shape[-1]) == (len(keys), keys.shape[-2])


def with_padding_known(keys: Tensor, lengths: Sequence[int]) -> Tensor:
    """Mark keys of which each row has only so many at its end, if attention gains by knowing that."""
    if not keys.is_cpu:
        return keys
    token_bytes = 2 * keys.nbytes // (len(keys) * keys.shape[-2])
    runs = _runs(tuple(lengths), keys.shape[-2], _CALL_BYTES // token_bytes)
    if len(runs) == 1:
        return keys
    marked = keys.as_subclass(_PaddedKeys)
    marked.runs = runs
    return marked


@lru_cache(maxsize=2)
def _runs(lengths: tuple[int, ...], window: int, call_cost: int) -> list[_Run]:
    """Begin a new run wherever that saves more tokens of padding than a call costs."""
    runs: list[_Run] = []
    for row, length in enumerate(min(own, window) for own in lengths):
        start, _, longest = runs[-1] if runs else (row, row, length)
        if runs and max(longest - length, (length - longest) * (row - start)) <= call_cost:
            runs[-1] = _Run(start, row + 1, max(longest, length))
        else:
            runs.append(_Run(row, row + 1, length))
    return runs
