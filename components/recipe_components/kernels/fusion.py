"""Has torch.compile turn a short chain of elementwise operations into one kernel."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from recipe_components.trials import Trial, passes

# On a CPU such chains stay in the cache, and compiling needs a C++ compiler.
FUSING_DEVICES = ("cuda",)
# Below this, a kernel takes the device less time than its call takes the host.
FEWEST_ELEMENTS = 2**20


class Fused:
    """Compiles a function at its first call, once for tensors of any size. Its first argument is a tensor."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        # Otherwise a sum's order is chosen by timing, and a resumed run would round in another way.
        return torch.compile(self.function, dynamic=True, options={"deterministic": True})

    def __call__(self, *arguments: Any) -> Any:
        with torch.autocast(arguments[0].device.type, enabled=False):
            return self.compiled(*map(_on_its_own, arguments))


def _on_its_own(value: Any) -> Any:
    """Hide that a tensor is a view, or the function would be compiled anew for each kind of tensor that it views."""
    is_view = isinstance(value, Tensor) and value._base is not None
    return torch.ops.aten._unsafe_view.default(value, value.shape) if is_view else value


def can_fuse(device: torch.device, dtype: torch.dtype) -> bool:
    """Tell whether the compiler serves the device. Triton needs a capability of 7.0."""
    return device.type in FUSING_DEVICES and (device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= 7)


def is_worth_fusing(tensor: Tensor, trial: Trial, elements: int | None = None) -> bool:
    """Tell whether to use the trial's kernel on a tensor, or on as many `elements` of its kind."""
    is_large = (tensor.numel() if elements is None else elements) >= FEWEST_ELEMENTS
    return is_large and type(tensor) is Tensor and passes(trial, tensor.device, tensor.dtype)
