"""NEFTune: noise on the input embeddings."""

import math
from collections.abc import Callable

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from recipe_engine import BaseRecipe, Callback, Purpose, RecipeError, Stage, Transform
from recipe_engine.rng import derive_seed


class NEFTune(Transform, Callback):
    """Add uniform noise to the input embeddings, in training only.

    An example's noise depends on the seed, the step and its own tokens alone. Examples then share no prefixes.

    Args:
        alpha: The noise lies within ± alpha / sqrt(L * d), for an example of L tokens and embeddings of width d.
    """

    stage = Stage.ADAPT
    purposes = (Purpose.TRAIN, Purpose.MEASURE)

    def __init__(self, seed: int, alpha: PositiveFloat = 5.0) -> None:
        self.seed = seed
        self.alpha = alpha
        self.step = 0
        self.is_in_use = False

    def apply(self, model: nn.Module) -> nn.Module:
        """Leave the model as it is: only a `LanguageModel` knows where each example stands, so that adds the noise."""
        return model

    def embedding_noise(self) -> Callable[[Tensor, int, torch.device], Tensor]:
        self.is_in_use = True
        return self._draw

    def _draw(self, tokens: Tensor, width: int, device: torch.device) -> Tensor:
        generator = torch.Generator(device).manual_seed(derive_seed("neftune", self.seed, self.step, tokens.tolist()))
        bound = self.alpha / math.sqrt(len(tokens) * width)
        return torch.empty(len(tokens), width, device=device).uniform_(-bound, bound, generator=generator)

    def on_start(self, run: BaseRecipe) -> None:
        if not self.is_in_use:
            raise RecipeError(
                f"transforms: NEFTune would add no noise to this {type(run.model).__name__} under "
                f"{type(run.objective).__name__}. It needs a model with get_input_embeddings, and an objective that "
                "is written on recipe_components.lm.LanguageModel, such as NextToken. Use those, or remove it."
            )

    def before_step(self, run: BaseRecipe) -> None:
        self.step = run.step
