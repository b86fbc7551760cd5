"""A checkpoint's model as one process would have it, with its large weights left in their files."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipe_components.checkpoint.encoding import read_shared_state
from recipe_components.checkpoint.named_state import changing_tensors, require_fit
from recipe_components.models.freeze import Freeze
from recipe_components.models.names import stock_name
from recipe_components.models.placement import is_offloaded, offload
from recipe_components.models.tensor_files import on_demand
from recipe_components.models.weights import OWN_SOURCE, Weights
from recipe_engine.assemble import Assembler
from recipe_engine.config.signatures import signature_of
from recipe_engine.config.spec import Recipe, Spec
from recipe_engine.mesh import choose_mesh
from recipe_engine.protocols import STORED_VALUE, Stage, Transform
from recipe_engine.rng import Generators

_ONLY_FOR_TRAINING = ("swap", "activation_checkpointing", "kernels", "compile", "distributed")


@torch.no_grad()
def rebuild(recipe: Recipe, checkpoint: Path, folder: Path) -> tuple[nn.Module, Any]:
    """The model, in this process alone, and the processor or else the tokenizer."""
    own = [spec for path, spec in recipe.specs.items() if path.startswith("transforms.")]
    # Such a transform may read or set any weight, unless it was written to work beside swap.
    needs_weights = "swap" not in recipe.specs and any(spec.target is not Freeze for spec in own)
    specs = {path: spec for path, spec in recipe.specs.items() if path not in _ONLY_FOR_TRAINING}
    if not needs_weights:
        path = "transforms.left_in_files"
        specs[path] = Spec(path, specs["model"].node, "", _LeftInFiles, signature_of(_LeftInFiles))
    parts = Assembler(replace(recipe, specs=specs), choose_mesh("cpu", "fp32"), folder)
    with Generators().preserved():
        tokenizer = parts.build_tokenizer()
        Generators().seed(recipe.seed)
        model = parts.build_model()
    saved = read_shared_state(checkpoint, "model")
    require_fit(changing_tensors(model), saved, checkpoint, parts.mesh.ranks)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in saved and is_offloaded(tensor):
            setattr(tensor, STORED_VALUE, saved[name])
        elif name in saved:
            tensor.copy_(saved[name].read())
    return model.eval(), parts.offers["processor"] or tokenizer


class _LeftInFiles(Transform):
    """Leaves the base model's matrices where they are, until each is written."""

    stage = Stage.PLACE

    def __init__(self, weights: Weights | None) -> None:
        self.weights = weights

    def apply(self, model: nn.Module) -> nn.Module:
        for name, parameter in model.named_parameters():
            key, is_large = stock_name(name), parameter.is_meta and parameter.ndim > 1
            if source := getattr(parameter, OWN_SOURCE, None):
                offload(parameter, torch.zeros((), dtype=parameter.dtype).expand(parameter.shape), source)
            elif self.weights is not None and is_large and key in self.weights and ".modules_to_save." not in name:
                read = partial(self.weights.read, key)
                stored = self.weights.locate(key) or on_demand(read, parameter.dtype, parameter.shape)
                offload(parameter, torch.tensor(torch.nan, dtype=parameter.dtype).expand(parameter.shape), stored)
        return model
