"""Parameters whose values are not in memory: still on meta, or kept elsewhere by layer swap."""

import torch
from torch import Tensor, nn

from recipe_components.models.tensor_files import StoredTensor
from recipe_engine.mesh import is_sharded
from recipe_engine.protocols import STORED_VALUE


def materialize(parameter: Tensor, value: Tensor) -> None:
    """Give a meta parameter its value. It stays the same object, so whatever is tied to it stays tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))


def offload(parameter: Tensor, stand_in: Tensor, stored: StoredTensor) -> None:
    materialize(parameter, stand_in)
    setattr(parameter, STORED_VALUE, stored)


def is_offloaded(parameter: Tensor) -> bool:
    return hasattr(parameter, STORED_VALUE)


def home_of(parameter: Tensor) -> Tensor | StoredTensor:
    """What holds the parameter's true value."""
    return getattr(parameter, STORED_VALUE, parameter)


def value_of(parameter: Tensor) -> Tensor:
    """The parameter's true value, wherever it is kept. For a shard, all the ranks that share it must ask."""
    if is_sharded(parameter):
        return parameter.detach().to(parameter.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    home = home_of(parameter)
    return home.read().to(parameter.device, parameter.dtype) if isinstance(home, StoredTensor) else home.detach()
