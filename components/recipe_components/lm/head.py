"""Works in the place of a model's head, so that the model never makes all of its logits."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

from recipe_components.lm.chunked_loss import LogitTransform, logprobs_from_states, losses_from_states
from recipe_components.lm.targets import Targets, TokenLosses
from recipe_components.models.blocks import plain_head
from recipe_components.models.info import head_of
from recipe_components.models.passes import keep_per_pass

# The keyword under which a model is given a `HeadRequest`.
HEAD_REQUEST = "head_request"

_intercepted: WeakSet[nn.Module] = WeakSet()


class HeadRequest(NamedTuple):
    """Asks for the head's input at the positions `sources`, or with `targets` for what is predicted there.

    Attributes:
        is_summed: Ask for `TokenLosses`, and not for each token's log-probability.
    """

    sources: Tensor
    targets: Targets | None = None
    logit_transform: LogitTransform | None = None
    is_summed: bool = False


class PerToken(NamedTuple):
    """The hidden state at each position that was asked for, and the log-probability of its target if it has one."""

    states: Tensor
    logprobs: Tensor | None = None


def intercept_head(model: nn.Module) -> None:
    """From now on, a call of the model with a `HeadRequest` returns its answer. Other calls are as before."""
    if model not in _intercepted:
        _intercepted.add(model)
        _Interception(model)


class _Interception:
    def __init__(self, model: nn.Module) -> None:
        self.request: HeadRequest | None = None
        self.result: TokenLosses | PerToken | None = None
        keep_per_pass(self, "request", "result")
        head = head_of(model)
        assert head
        # Beside a trained copy of the head stands the original, which serves while the adapter is off.
        for layer in [own for own in head.modules() if type(own) is nn.Linear] if plain_head(model) else [head]:
            layer.forward = partial(self._forward, layer, layer.forward)
        model.register_forward_pre_hook(self._take_request, with_kwargs=True)
        # First, because FSDP's hook must see the tensor from which the backward pass starts.
        model.register_forward_hook(self._give_result, prepend=True)

    def _take_request(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.request = kwargs.pop(HEAD_REQUEST, None)

    def _forward(self, head: Any, usual: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        if self.request is None:
            return usual(hidden)
        (sources, targets, logit_transform, is_summed), self.request = self.request, None
        states = hidden.flatten(0, -2).index_select(0, sources)
        if targets is None or logit_transform is None:
            self.result = PerToken(states)
        elif is_summed:
            self.result = losses_from_states(states, head, targets, logit_transform)
        else:
            self.result = PerToken(states, logprobs_from_states(states, head, targets.tokens, logit_transform))
        return hidden.new_empty(len(hidden), 0, head.out_features)

    def _give_result(self, model: nn.Module, args: Any, output: Any) -> TokenLosses | PerToken | None:
        result, self.result = self.result, None
        return result


def find_logit_transform(config: Any, raw: Tensor, final: Tensor) -> LogitTransform | None:
    """Find which of the settings that architectures have for it turned the head's output into the model's logits."""
    scales = [getattr(config, "logit_scale", None), 1 / (getattr(config, "logits_scaling", None) or 1), 1.0]
    tolerance = 1e-5 if raw.dtype is torch.float32 else 2e-2
    for scale in filter(None, scales):
        logit_transform = LogitTransform(scale, getattr(config, "final_logit_softcapping", None))
        expected = logit_transform.in_place(raw.to(torch.float32, copy=True))
        if final.shape == raw.shape and torch.allclose(final.float(), expected, rtol=tolerance, atol=1e-5):
            return logit_transform
    return None
