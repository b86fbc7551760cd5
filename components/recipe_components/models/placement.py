"""Parameters whose values are not in memory: still on meta, or kept elsewhere by layer swap."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_READER = "_read_offloaded_value"


def materialize(parameter: Tensor, value: Tensor) -> None:
    """Give a meta parameter its value. It stays the same object, so whatever is tied to it stays tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))


def mark_offloaded(parameter: Tensor, read: Callable[[], Tensor]) -> None:
    setattr(parameter, _READER, read)


def is_offloaded(parameter: Tensor) -> bool:
    return hasattr(parameter, _READER)


def value_of(parameter: Tensor) -> Tensor:
    """The parameter's true value, wherever it is kept."""
    if is_offloaded(parameter):
        return getattr(parameter, _READER)().to(parameter.dtype)
    return parameter.detach()
