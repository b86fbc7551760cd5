"""Where the values of a model that was built on meta come from."""

from typing import Protocol

import torch
from torch import Tensor, nn

from recipe_components.models.names import stock_name
from recipe_components.models.placement import materialize
from recipe_components.models.shards import ON_HOST, sharded_like
from recipe_components.models.tensor_files import StoredTensor
from recipe_engine.mesh import is_sharded

# A parameter with this attribute is filled from that StoredTensor, and not from the model's own files.
OWN_SOURCE = "own_source"


class Weights(Protocol):
    """Values by their names in the unchanged model, one at a time and in any order."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str) -> Tensor: ...

    def locate(self, name: str) -> StoredTensor | None:
        """Where the value lies in a file, if it lies there as it is."""


def stored_value_of(name: str, parameter: Tensor, weights: Weights) -> StoredTensor | None:
    """Of a parameter that is still on meta."""
    return getattr(parameter, OWN_SOURCE, None) or weights.locate(stock_name(name))


def load_weights(model: nn.Module, weights: Weights, device: torch.device) -> None:
    """Fill the parameters that are on meta. Those that a transform added are NaN until its `after_load`."""
    for name, parameter in model.named_parameters():
        if not parameter.is_meta:
            continue
        key, home = stock_name(name), torch.device("cpu") if hasattr(parameter, ON_HOST) else device
        if hasattr(parameter, OWN_SOURCE):
            materialize(parameter, getattr(parameter, OWN_SOURCE).read().to(home))
        elif key not in weights:
            materialize(parameter, torch.full_like(parameter, torch.nan, device=home))
        elif is_sharded(parameter):
            materialize(parameter, sharded_like(parameter, weights.locate(key) or weights.read(key), device=home))
        else:
            materialize(parameter, weights.read(key).to(home, parameter.dtype))
    for name, buffer in model.named_buffers():
        if stock_name(name) in weights:
            buffer.copy_(weights.read(stock_name(name)))
