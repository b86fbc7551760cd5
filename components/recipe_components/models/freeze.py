"""Freezing by pattern."""

from torch import nn

from recipe_components.models.parts import select_in
from recipe_components.traits import FROZEN
from recipe_engine import Stage, Transform


class Freeze(Transform):
    """Keep some parameters as they are. Freezing one of two tied parameters freezes both.

    Args:
        patterns: Parts of parameter names, such as `embed_tokens` or `layers.[0-3]`.
    """

    stage = Stage.ADAPT
    provides = (FROZEN,)
    touches_weights = False

    def __init__(self, patterns: list[str]) -> None:
        self.patterns = patterns

    def apply(self, model: nn.Module) -> nn.Module:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name in select_in(model, self.patterns, parameters, "patterns"):
            parameters[name].requires_grad_(False)
        return model
