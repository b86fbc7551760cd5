"""Gives each example the RoPE scaling of its own length, under LongRoPE and dynamic NTK scaling.

transformers scales a whole batch by its highest position, and under dynamic scaling by that of earlier calls too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from recipe_components.lm.boundaries import Boundaries, boundaries_of
from recipe_components.models.info import SCALED_BY_LENGTH

_scaled: WeakSet[nn.Module] = WeakSet()


def scale_by_example(model: nn.Module) -> None:
    """Have no later call depend on an earlier one, and have each call with `Places` scale its examples one by one."""
    if fresh := [module for module in model.modules() if _follows_length(module) and module not in _scaled]:
        _scaled.update(fresh)
        boundaries = boundaries_of(model)
        boundaries.carry_to(fresh, model)
        for module in fresh:
            module.forward = partial(_by_example, boundaries, module.forward)


def _follows_length(module: nn.Module) -> bool:
    """A rotary embedding has one `rope_type`, or one for each type of layer."""
    kinds = str(getattr(module, "rope_type", ""))
    return any(kind in kinds for kind in SCALED_BY_LENGTH) and not any(True for _ in module.children())


@torch.compiler.disable
def _by_example(
    boundaries: Boundaries, usual: Callable[..., Any], /, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    def afresh(positions: Tensor) -> Any:
        usual(x, torch.zeros_like(positions[..., :1]), *args, **kwargs)  # A short input makes it forget a long one.
        return usual(x, positions, *args, **kwargs)

    places = boundaries.places
    if places is None or position_ids.shape[-1] != places.shape[1]:
        return afresh(position_ids)
    # A model that sees images has several positions for each token, in a further dimension at the front.
    flat = position_ids.expand(*position_ids.shape[:-2], *places.shape).flatten(-2)[..., None, :]
    paths, parts = [path.to(x.device) for path in places.paths if len(path)], []
    for path in paths:
        # With no positions given, the model counts the padding on the left. RoPE sees only their differences.
        own = flat[..., path]
        parts.append(afresh(own - own.min().minimum(path[0] % places.shape[1])))

    def joined(*tables: Tensor) -> Tensor:
        values = torch.cat(tables, 1)[0]
        whole = values.new_zeros(places.shape.numel(), *values.shape[1:])
        return whole.index_put_((torch.cat(paths),), values).unflatten(0, places.shape)

    return tree_map(joined, *parts)
