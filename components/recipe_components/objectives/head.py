"""Computes the loss in the place of a model's head, so that the model never makes all of its logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from recipe_components.models.blocks import plain_head
from recipe_components.objectives.chunked_loss import Squash, Targets, TokenLosses, losses_from_states


class LossInHead:
    """A call of the model with `next_tokens=(sources, targets)` returns `TokenLosses`. Other calls are as before."""

    def __init__(self, model: nn.Module, squash: Squash) -> None:
        head = plain_head(model)
        assert head
        self.squash = squash
        self.request: tuple[Tensor, Targets] | None = None
        self.result: TokenLosses | None = None
        head.forward = partial(self._forward, head, head.forward)  # type: ignore[method-assign]
        model.register_forward_pre_hook(self._take_request, with_kwargs=True)
        # First, because FSDP's hook must see the tensor from which the backward pass starts.
        model.register_forward_hook(self._give_result, prepend=True)

    def _take_request(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.request = kwargs.pop("next_tokens", None)

    def _forward(self, head: nn.Linear, usual: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        if self.request is None:
            return usual(hidden)
        (sources, targets), self.request = self.request, None
        states = hidden.flatten(0, -2).index_select(0, sources)
        self.result = losses_from_states(states, head, targets, self.squash)
        return hidden.new_empty(len(hidden), 0, head.out_features)

    def _give_result(self, model: nn.Module, args: Any, output: Any) -> TokenLosses | None:
        result, self.result = self.result, None
        return result


def find_squash(config: Any, raw: Tensor, final: Tensor) -> Squash | None:
    """Which of the settings that architectures have for it turned the head's output into the model's logits."""
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    scales = [getattr(config, "logit_scale", None), 1 / (getattr(config, "logits_scaling", None) or 1), 1.0]
    tolerance = 1e-5 if raw.dtype is torch.float32 else 2e-2
    for scale in filter(None, scales):
        squash = Squash(scale, getattr(config, "final_logit_softcapping", None))
        expected = squash.in_place(raw.to(torch.float32, copy=True))
        if final.shape == raw.shape and torch.allclose(final.float(), expected, rtol=tolerance, atol=1e-5):
            return squash
    return None
