"""Any image-text model that transformers knows, if its images become tokens of a causal language model."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from recipe_components.models.causal_lm import CausalLM
from recipe_components.models.parts import lies_in, parts_of
from recipe_components.traits import SEES_IMAGES
from recipe_engine import OptionError, Recipe


class VisionLanguageModel(CausalLM):
    """Wherever a recipe takes patterns, `vision_tower`, `connector` and `language_model` name its parts.

    Args:
        options: Those of `CausalLM`.
    """

    provides = (SEES_IMAGES,)
    auto_class = "AutoModelForImageTextToText"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if self.module.config.is_encoder_decoder or not parts_of(self.module):
            name = type(self.module).__name__
            raise OptionError("", f"is a {name}, which is not a vision tower in front of a causal language model.")

    def load(self, model: nn.Module) -> None:
        super().load(model)
        language = parts_of(model)["language_model"]
        if any(item.requires_grad and not lies_in(name, language) for name, item in model.named_parameters()):
            self.module.get_input_embeddings().register_forward_hook(_with_gradient)

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        yield from CausalLM.check_options(options, recipe)
        for axis in ("tp_size", "pp_size", "cp_size"):
            if recipe.axis_sizes[axis] > 1:
                yield OptionError("", f"sees images, which distributed.{axis} cannot share out. Use dp_shard_size.")


def _with_gradient(module: nn.Module, args: Any, output: Tensor) -> Tensor:
    """Give a micro-batch with no image the backward pass of one with some.

    Or it might have none at all, and sharded ranks would add up their gradients in different orders.
    """
    return output.detach().requires_grad_().clone() if torch.is_grad_enabled() and not output.requires_grad else output
