"""Fresh weights for a transformers model, drawn one tensor at a time by the model's own rules."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from recipe_engine import OptionError
from recipe_engine.rng import Generators, derive_seed


class RandomWeights:
    """Each tensor has a seed of its own, so its value does not depend on which were drawn before it."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        # Our own copy, which no transform changes. It is on meta, so it costs nothing.
        self.skeleton = deepcopy(model)
        self.seed = seed
        first_names = {parameter: name for name, parameter in self.skeleton.named_parameters()}
        every_name = self.skeleton.named_parameters(remove_duplicate=False)
        self.first_names = {name: first_names[parameter] for name, parameter in every_name}

    def __contains__(self, name: str) -> bool:
        return name in self.first_names

    def locate(self, name: str) -> None:
        return None

    @torch.no_grad()
    def read(self, name: str) -> Tensor:
        *path, attribute = self.first_names[name].split(".")
        lineage = [self.skeleton.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
        on_meta = getattr(lineage[-1], attribute)
        value = nn.Parameter(torch.full(on_meta.shape, torch.nan))
        setattr(lineage[-1], attribute, value)
        generators = Generators()
        with generators.preserved():
            generators.seed(derive_seed(self.seed, self.first_names[name]))
            try:
                _initialise(lineage, value)
            except NotImplementedError:  # The rule reads another weight, which is on meta.
                value.fill_(torch.nan)
        setattr(lineage[-1], attribute, on_meta)
        if value.isnan().any():
            raise OptionError("config", f"describes a model that has no rule for drawing {name}. Load weights instead.")
        return value.detach()


def _initialise(lineage: list[Any], value: Tensor) -> None:
    """Apply the rules from the owner up to the root, since a parent may redraw its children's weights."""
    for depth in reversed(range(len(lineage))):
        rules = next(module for module in reversed(lineage[: depth + 1]) if hasattr(module, "_init_weights"))
        rules._init_weights(lineage[depth])
    if value.isnan().any() and hasattr(lineage[-1], "reset_parameters"):
        lineage[-1].reset_parameters()
