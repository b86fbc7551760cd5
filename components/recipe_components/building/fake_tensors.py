"""Tensors of any size that cost no memory, and arithmetic on them that costs no time."""

import math
import mmap
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_LARGE = 2**14
_fakes: WeakSet[torch.UntypedStorage] = WeakSet()


def fake_like(tensor: Tensor) -> Tensor:
    """Zeros. The system gives a page its memory only when it is written."""
    length = tensor.untyped_storage().nbytes()
    if not length:
        return torch.empty_like(tensor, device="cpu")
    pages = torch.frombuffer(mmap.mmap(-1, length, mmap.MAP_PRIVATE), dtype=torch.uint8).untyped_storage()
    _fakes.add(pages)
    return torch.empty(0, dtype=tensor.dtype).set_(pages, 0, tensor.shape, tensor.stride())


class SkippedArithmetic(TorchDispatchMode):
    """A large operation on a fake tensor gives fake tensors of the right shape. All others are carried out.

    On the meta device nothing could be read, and models and our objectives do read their tokens, masks and pixels.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags or not _is_skipped(func, args, kwargs):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0]) if func._schema.returns else None
        try:
            meta_args, meta_kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
            shapes = func(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        except (NotImplementedError, RuntimeError):  # Its result's shape depends on the values.
            return func(*args, **kwargs)
        return tree_map_only(Tensor, fake_like, shapes)


def _is_skipped(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func.overloadpacket is torch.ops.aten.zeros:
        return math.prod(args[0]) > _LARGE
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and not leaf.is_sparse]
    return any(item.numel() > _LARGE for item in tensors) and any(item.untyped_storage() in _fakes for item in tensors)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
