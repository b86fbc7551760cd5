"""A gated MLP whose activation and product are one kernel, which keeps one tensor fewer for the backward pass."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe_components.kernels.fusion import Fused, can_fuse, is_worth_fusing
from recipe_components.models.blocks import has_hooks
from recipe_components.trials import Trial, drawn
from recipe_engine.rng import Generators

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# The activations that a fused kernel may stand in for. A hook on one turns that kernel off.
fused_activations: WeakSet[nn.Module] = WeakSet()


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


def _trial_inputs(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    return [part.requires_grad_() for part in drawn([(2**21,)] * 2, device, dtype)]


SWIGLU = Trial("the fused SwiGLU", Fused(_swiglu), _swiglu, _trial_inputs, can_fuse)
GEGLU = Trial("the fused GeGLU", Fused(_geglu), _geglu, _trial_inputs, can_fuse)


def fused_mlp(module: nn.Module) -> Callable[..., Tensor] | None:
    """Return a forward function for the module, if it does nothing but gate between its three projections."""
    if set(module._modules) != {*_PROJECTIONS, "act_fn"}:
        return None
    # From values at which the two GELUs differ to those at which a model would clamp.
    inputs = torch.linspace(-4, 4, 64).sinh().mul(4).view(1, 2, 32)
    stand_ins = {"gate_proj": lambda x: x - 1, "up_proj": lambda x: 2 - x, "down_proj": lambda x: 3 * x + 1}
    twin: Any = copy(module)
    vars(twin).update(_modules=module._modules | stand_ins, training=True)
    try:
        with torch.no_grad(), Generators().preserved():
            expected = type(module).forward(twin, inputs)
    except Exception:  # It takes other arguments or has weights of its own, so it is another kind of layer.
        return None
    for trial in (SWIGLU, GEGLU):
        ours = 3 * trial.plain(inputs - 1, 2 - inputs) + 1
        if isinstance(expected, Tensor) and expected.shape == ours.shape and torch.allclose(ours, expected, atol=1e-5):
            fused_activations.add(module.get_submodule("act_fn"))
            return partial(_forward, module, trial)
    return None


def _forward(module: Any, trial: Trial, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) != 1 or kwargs or has_hooks(module.act_fn):
        return type(module).forward(module, *args, **kwargs)
    gate, up = module.gate_proj(args[0]), module.up_proj(args[0])
    if gate.dtype is up.dtype and is_worth_fusing(gate, trial):
        # Flat, so that every shape of batch has the same kernel.
        return module.down_proj(trial.fast(gate.reshape(-1), up.reshape(-1)).view(gate.shape))
    return module.down_proj(module.act_fn(gate) * up)
