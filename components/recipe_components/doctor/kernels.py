"""Checks each fast kernel, and each shortcut of our own, against the plain path."""

import os
import pkgutil
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe_components import kernels, lm
from recipe_components.doctor.checks import Check, Failed, NotAvailable
from recipe_components.kernels.fusion import can_fuse
from recipe_components.kernels.lora import lean_lora
from recipe_components.kernels.norm import lean_norm
from recipe_components.lm.blockwise_attention import Rule, blockwise_attention
from recipe_components.lm.chunked_loss import losses_from_states, tiling_on
from recipe_components.lm.layout import Layout, Segment
from recipe_components.lm.softmax import LogitTransform
from recipe_components.lm.targets import Targets
from recipe_components.optim import symmetric
from recipe_components.storage import pinned
from recipe_components.trials import Trial, drawn
from recipe_engine import Mesh

_LENGTHS = (600, 41)  # The first is too long for its probabilities to be kept.
_RULE = Rule(scale=0.2, window=550)


def kernel_checks(mesh: Mesh) -> Iterator[tuple[str, Check]]:
    """Only in the device's usual precision, since a kernel is compiled anew for each."""
    for trial in (*SHORTCUTS, *declared_trials()):
        yield trial.name, partial(_check, trial, mesh)


def declared_trials() -> list[Trial]:
    """Find the trials that a run consults, so that a new kernel is checked without being listed here."""
    names = (found.name for own in (kernels, lm) for found in pkgutil.walk_packages(own.__path__, f"{own.__name__}."))
    modules = (*map(import_module, names), symmetric, pinned)
    return list(dict.fromkeys(item for own in modules for item in vars(own).values() if isinstance(item, Trial)))


def _check(trial: Trial, mesh: Mesh) -> str:
    if not trial.suits(mesh.device, mesh.dtype):
        raise NotAvailable("not available here")
    if objection := trial.objection(mesh.device, mesh.dtype):
        raise Failed(objection)
    if trial.suits is can_fuse and "1" in map(os.environ.get, ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE")):
        raise NotAvailable("not available here, since torch.compile is turned off")  # No kernel was made.
    return ""


def _trained(shapes: list[tuple[int, ...]], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    return [part.requires_grad_() for part in drawn(shapes, device, dtype)]


def _called(module: nn.Module, shortcut: Callable[..., Any] | None, inputs: Tensor, weights: dict[str, Tensor]) -> Any:
    if shortcut:
        if not (forward := shortcut(module)):
            raise Failed(f"it does not take {type(module).__name__}")
        module.forward = forward
    return torch.func.functional_call(module, weights, inputs)


def _norm(shortcut: Callable[..., Any] | None, inputs: Tensor, weight: Tensor) -> Tensor:
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    return _called(LlamaRMSNorm(len(weight)), shortcut, inputs, {"weight": weight})


def _lora(shortcut: Callable[..., Any] | None, inputs: Tensor, down: Tensor, up: Tensor) -> Tensor:
    from peft import LoraConfig, inject_adapter_in_model

    holder = nn.ModuleDict({"layer": nn.Linear(down.shape[1], len(up), bias=False)})
    layer = inject_adapter_in_model(LoraConfig(r=len(down), lora_alpha=16, target_modules=["layer"]), holder)["layer"]
    (base,) = drawn([(len(up), down.shape[1])], inputs.device, inputs.dtype, seed=1)
    weights = {"base_layer.weight": base, "lora_A.default.weight": down, "lora_B.default.weight": up}
    return _called(layer, shortcut, inputs, weights)


def _blockwise(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    segments = [Segment(0, _LENGTHS[0], 0), Segment(_LENGTHS[0], sum(_LENGTHS), 0)]
    layout = Layout(segments, torch.arange(sum(_LENGTHS), device=query.device))
    return blockwise_attention(query, key, value, layout, _RULE)


def _masked(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attention as a textbook has it, in fp32 on the CPU, with one head of keys."""
    query, key, value = (part.cpu().float() for part in (query, key, value))
    visible = torch.block_diag(*(torch.ones(own, own) for own in _LENGTHS)).tril().triu(1 - (_RULE.window or 0)).bool()
    return ((query @ key.mT * _RULE.scale).where(visible, -torch.inf).softmax(-1) @ value).transpose(0, 1)


def _head_inputs(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    vocabulary = tiling_on(device).rows + 200
    hidden, weight = drawn([(20, 32), (vocabulary, 32)], device, dtype)
    tokens = torch.linspace(0, vocabulary - 1, len(hidden)).long().to(device)
    return [hidden.requires_grad_(), (weight / 4).requires_grad_(), tokens]


def _tiled_loss(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
    head: Any = nn.Linear(1, 1, bias=False)
    head._parameters["weight"], (head.out_features, head.in_features) = weight, weight.shape
    return losses_from_states(hidden, head, Targets(tokens), LogitTransform()).total[None]


def _whole_loss(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
    return F.cross_entropy(hidden.cpu().float() @ weight.cpu().float().T, tokens.cpu(), reduction="sum")[None]


def _shortcut(name: str, fast: Callable[..., Any], plain: Callable[..., Any], inputs: Callable[..., Any]) -> Trial:
    return Trial(name, fast, plain, inputs, suits=lambda device, dtype: True)


# These are written in plain PyTorch, so a run uses them on any device without a trial.
SHORTCUTS = (
    _shortcut(
        "the lean RMS norm", partial(_norm, lean_norm), partial(_norm, None), partial(_trained, [(2, 9, 64), (64,)])
    ),
    _shortcut(
        "the lean LoRA layer",
        partial(_lora, lean_lora),
        partial(_lora, None),
        partial(_trained, [(2, 9, 64), (8, 64), (48, 8)]),
    ),
    _shortcut(
        "blockwise attention",
        _blockwise,
        _masked,
        partial(_trained, [(2, sum(_LENGTHS), 32), *[(1, sum(_LENGTHS), 32)] * 2]),
    ),
    _shortcut("the tiled loss", _tiled_loss, _whole_loss, _head_inputs),
)
