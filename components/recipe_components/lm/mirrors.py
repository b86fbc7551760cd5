"""Inputs on the device that keep a copy on the host, from which a model's questions about them are answered.

transformers asks in each pass whether a mask has padding, whether positions start over, and how many tokens stand for
images. Each answer from the device would make the host wait for all the work that it has queued.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from recipe_components.building import BuiltModel
from recipe_components.kernels.compile import Compile
from recipe_engine.mesh import sent_to

_READS = frozenset({"__bool__", "__format__", "__index__", "__int__", "item", "tolist"})
# Of a further tensor, these take only the shape or the type.
_CONFORMING = frozenset({"bool", "expand_as", "int", "long", "to"})
# These give the same on any device. Whatever else is done to a mirrored tensor gives a plain one.
_FOLLOWED = frozenset(
    """__and__ __eq__ __getitem__ __invert__ __ne__ __or__ _is_all_true add all any cumsum diff eq expand flatten ge gt
    le lt max min mul ne prod reshape squeeze sub sum unsqueeze view __floordiv__""".split()  # noqa: SIM905
)


class Mirrored(Tensor):
    """A tensor of integers or booleans. Once it is changed in place, its copy on the host is no longer used."""

    plain: Tensor
    host: Tensor
    version: int

    @classmethod
    def of(cls, plain: Tensor, host: Tensor) -> Tensor:
        mirrored = plain.as_subclass(cls)
        mirrored.plain, mirrored.host, mirrored.version = plain, host, plain._version
        return mirrored

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        def on(side: str) -> Any:
            own_args, own_kwargs = tree_map_only(cls, lambda item: getattr(item, side), (args, kwargs or {}))
            return func(*own_args, **own_kwargs)

        name = getattr(func, "__name__", "")
        if name in _READS and _is_known(args[0]):
            return on("host")
        if name == "masked_scatter" and len(args) == 3 and _selects_rows(args[1], args[0]):
            return _rows_replaced(*args)
        result = on("plain")
        if type(result) is not Tensor or result.is_cpu or result.is_floating_point() or result.is_inference():
            return result
        if name in _CONFORMING and args and _is_known(args[0]):
            return cls.of(result, args[0].host.to(result.dtype).expand(result.shape))
        tensors = (item for item in tree_leaves((args, kwargs)) if isinstance(item, Tensor))
        return cls.of(result, on("host")) if name in _FOLLOWED and all(map(_is_known, tensors)) else result


def _is_known(tensor: Any) -> bool:
    return isinstance(tensor, Mirrored) and tensor.plain._version == tensor.version


def _selects_rows(mask: Any, states: Tensor) -> bool:
    if not (_is_known(mask) and 1 < mask.ndim == states.ndim and mask.shape[:-1] == states.shape[:-1]):
        return False
    return mask.host.shape[-1] == 1 or mask.host.stride(-1) == 0


def _rows_replaced(states: Tensor, mask: Mirrored, source: Tensor) -> Tensor:
    """Put an image's states among the tokens'. The backward pass of `masked_scatter` waits to count the mask."""
    rows, width = mask.host[..., 0].flatten().nonzero().flatten(), states.shape[-1]
    source = source.flatten()[: len(rows) * width].view(len(rows), width)
    return states.reshape(-1, width).index_copy(0, sent_to(rows, states.device), source).view_as(states)


def with_mirrors(inputs: dict[str, Any], model: BuiltModel) -> dict[str, Any]:
    """Send a transformers model's tokens, masks and sizes to a GPU as mirrored tensors, and leave all else as it is."""
    mesh, attention = model.mesh, model.source.options.get("attn_implementation")
    # The compiler, sharded tensors and other libraries' attention are made for plain tensors.
    needs_plain = model.transform(Compile) or mesh.splits_model or attention not in (None, "eager", "sdpa")
    if mesh.device.type != "cuda" or needs_plain or torch.is_inference_mode_enabled():
        return inputs
    return inputs | {
        name: Mirrored.of(sent_to(item, mesh.device), item)
        for name, item in inputs.items()
        if type(item) is Tensor and item.is_cpu and not item.is_floating_point()
    }
