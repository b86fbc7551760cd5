"""What single architectures need before they can be trained like all the others."""

from typing import Any

import torch
from torch import nn


def mend_quirks(model: Any) -> None:
    if model.config.model_type == "molmo2":
        model.register_forward_pre_hook(_with_token_types, with_kwargs=True)
    elif model.config.model_type == "rwkv":
        # Outside training it divides some weights in place, to suit fp16. The result is the same without that.
        model.base_model._rescale_layers = _leave_weights_alone


def _with_token_types(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """In training, Molmo 2 insists on being told which tokens are an image's, even if none is."""
    if model.training and "input_ids" in kwargs:
        kwargs.setdefault("mm_token_type_ids", torch.zeros_like(kwargs["input_ids"]))


def _leave_weights_alone() -> None:
    pass
