"""Finds out, by trying, whether a model can be given several examples in one row."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from recipe_engine.mesh import Mesh
from recipe_engine.rng import Generators

_FIRST, _SECOND = [3, 5, 7], [4, 6, 8, 9]


def keeps_examples_apart(model: Any, mesh: Mesh, fixed_arguments: Mapping[str, Any]) -> bool:
    """Whether restarting `position_ids` makes the second example of a row come out as it does alone."""
    if not hasattr(model, "get_input_embeddings"):
        return False
    embedded: list[Tensor] = []

    def watch(module: Any, args: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    def logits(**inputs: list[int]) -> Tensor:
        tensors = {name: torch.tensor([row], device=mesh.device) for name, row in inputs.items()}
        with mesh.autocast():
            output = model(**tensors, **fixed_arguments)
        return getattr(output, "logits", output)[0, -len(_SECOND) :].float()

    was_training = model.training
    model.eval()
    try:
        with Generators(mesh.device).preserved():
            with torch.no_grad():
                alone = logits(input_ids=_SECOND)
            with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(watch):
                packed = logits(input_ids=_FIRST + _SECOND, position_ids=[*range(len(_FIRST)), *range(len(_SECOND))])
                if not embedded:
                    return False
                (influence,) = torch.autograd.grad(packed.max(dim=1).values.sum(), embedded[0])
    finally:
        model.train(was_training)
    # A leak shows as a gradient that is not exactly zero, however small it is and whatever the precision.
    if influence.flatten(0, 1)[: len(_FIRST)].any():
        return False
    tolerance = 1e-3 if mesh.dtype is torch.float32 else 1e-1
    return bool((packed - alone).norm() <= tolerance * alone.norm())
