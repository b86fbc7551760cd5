"""Adds a transform's noise to the input embeddings of each example, wherever its tokens have been put."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe_components.building import BuiltModel
from recipe_components.lm.boundaries import Boundaries, boundaries_of
from recipe_components.models.info import ModelInfo
from recipe_engine.mesh import sent_to

Draw = Callable[[Tensor, int, torch.device], Tensor]

_noised: WeakSet[nn.Module] = WeakSet()


@runtime_checkable
class NoisesEmbeddings(Protocol):
    """A transform that adds noise to the input embeddings in training."""

    def embedding_noise(self) -> Draw:
        """Return a function from an example's tokens, the embeddings' width and a device to noise for each token.

        A `LanguageModel` asks for it when it is made, if it will add the noise.
        """


def add_noise(built: BuiltModel) -> bool:
    """Have each later call in training mode with `Places` add the transforms' noise. Tell whether there is any."""
    model, find_embedding = built.module, ModelInfo(built.module).get_input_embeddings
    sources = [transform for transform in built.transforms.values() if isinstance(transform, NoisesEmbeddings)]
    if sources and find_embedding and model not in _noised:
        _noised.add(model)
        draws = [source.embedding_noise() for source in sources]
        find_embedding().register_forward_hook(partial(_with_noise, boundaries_of(model), draws))
    return model in _noised


def _with_noise(boundaries: Boundaries, draws: Sequence[Draw], layer: nn.Module, args: Any, output: Tensor) -> Tensor:
    places, width = boundaries.places, output.shape[-1]
    if places is None or not layer.training:
        return output
    # A model may also look up single tokens, such as the one that stands for an image.
    if output.shape[:-1] != (places.shape if places.own is None else (1, len(places.own))):
        return output
    noise = output.new_zeros(places.shape.numel(), width)
    for tokens, path in zip(places.tokens, places.paths, strict=True):
        for draw in draws if len(path) else ():
            own = draw(tokens, width, output.device)[: len(path)]
            noise.index_add_(0, sent_to(path, output.device), own.to(output.dtype))
    if places.own is not None:
        noise = F.pad(noise, (0, 0, 0, 1))[sent_to(places.own.clamp(max=len(noise)), output.device)]
    return output + noise.view_as(output)
