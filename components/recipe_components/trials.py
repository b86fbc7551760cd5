"""Tries a fast kernel on the user's own device against the plain path, before a run relies on it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from recipe_engine.errors import ABOUT_ONE_RANK, first_line

log = logging.getLogger(__name__)

# Of the difference's norm, as a share of the result's. fp32's leaves room for matmuls in tf32.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True, eq=False)
class Trial:
    """Two ways to compute the same tensors.

    Attributes:
        name: What a message calls the kernel, such as "flash attention".
        inputs: Makes the arguments of both ways, for a device and a type, with `drawn`. The gradients of those that
            require one are compared too.
        suits: Tells whether the kernel is meant for that device and type at all.
    """

    name: str
    fast: Callable[..., Any]
    plain: Callable[..., Any]
    inputs: Callable[[torch.device, torch.dtype], Sequence[Any]]
    suits: Callable[[torch.device, torch.dtype], bool]

    def objection(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Say how the kernel fails or differs, if it does. It may be asked in the middle of a forward pass."""
        with (
            _disable_current_modes(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            expected = _outcome(self.plain, self.inputs(device, dtype))
            try:
                found = _outcome(self.fast, self.inputs(device, dtype))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Compilers and drivers have errors of every kind.
                return f"it fails ({type(error).__name__}: {first_line(error)})"
        if [part.shape for part in found] != [part.shape for part in expected]:
            return "its results have other shapes"
        for ours, plain in zip(found, expected, strict=True):
            if not (share := float((ours - plain).norm() / plain.norm().clamp(min=1e-12))) <= _TOLERANCES[dtype]:
                return f"its result differs from the plain one by {share:.1%}"
        return None


@cache
def passes(trial: Trial, device: torch.device, dtype: torch.dtype) -> bool:
    """Tell whether to use the kernel. It is tried once in a process, with a warning if it must be left out."""
    if not trial.suits(device, dtype):
        return False
    if objection := trial.objection(device, dtype):
        problem = f"{trial.name} is left out on {device}, because {objection}."
        log.warning(f"kernels: {problem} The run is slower. `recipe-run doctor` says more.", extra=ABOUT_ONE_RANK)
    return not objection


def drawn(shapes: Sequence[Sequence[int]], device: torch.device, dtype: torch.dtype, seed: int = 0) -> list[Tensor]:
    """Return normally distributed tensors, the same each time, and leave the run's generators alone."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(*shape, generator=generator).to(dtype).to(device) for shape in shapes]


def _outcome(function: Callable[..., Any], inputs: Sequence[Any]) -> list[Tensor]:
    results = [leaf for leaf in tree_leaves(function(*inputs)) if isinstance(leaf, Tensor)]
    if wanted := [item for item in inputs if isinstance(item, Tensor) and item.requires_grad]:
        arriving = [drawn([part.shape], part.device, part.dtype, seed)[0] for seed, part in enumerate(results, 1)]
        results += torch.autograd.grad(results, wanted, arriving)
    return [part.detach().cpu().float() for part in results]
