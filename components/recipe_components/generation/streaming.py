"""Runs a model that no recipe describes and that is too large for the memory, by swapping its blocks."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipe_components.adapters import LoRA
from recipe_components.building.builder import build_unnamed_model
from recipe_components.models import CausalLM
from recipe_components.models.device_memory import free_on_host
from recipe_components.swap import LayerSwap
from recipe_engine import Mesh, Recipe
from recipe_engine.protocols import DeferredModel

# What loading and a short forward pass take beyond the weights.
_OVERHEAD = 1.3


class ModelInFiles(CausalLM):
    """A model on meta, of the class that one of transformers' auto classes makes."""

    def __init__(self, auto_class: str, **options: Any) -> None:
        self.auto_class = auto_class
        super().__init__(**options)

    def _leaves_out_towers(self, recipe: Recipe | None) -> bool:
        return False


def free_bytes(mesh: Mesh) -> int:
    if mesh.device.type == "cuda":
        return torch.cuda.mem_get_info(mesh.device)[0]
    return free_on_host(mesh.device)


def fits(model: nn.Module, mesh: Mesh, room: int) -> bool:
    return _OVERHEAD * mesh.dtype.itemsize * sum(parameter.numel() for parameter in model.parameters()) <= room


def streamed(model: DeferredModel, adapter: str | None, mesh: Mesh, stack: ExitStack, swaps: bool = True) -> nn.Module:
    """Build it as a run would. If it `swaps`, it holds one block in memory at a time, until `stack` is closed."""
    recipe = Recipe(Path(), 0, None, str(mesh.device), mesh.precision, [], {}, set(), {})
    transforms: dict[str, Any] = {"peft": LoRA(recipe, 0, mesh, adapter_path=adapter)} if adapter else {}
    if swaps:
        folder = Path(tempfile.gettempdir())
        transforms["swap"] = LayerSwap(mesh, recipe, model.weights, folder, prefetch=0, store="disk")
    return stack.enter_context(build_unnamed_model(model, transforms, recipe, mesh)).module
