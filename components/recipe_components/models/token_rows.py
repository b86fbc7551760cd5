"""A few trained rows in the place of those of a frozen embedding or head, which is neither copied nor changed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TokenRows(nn.Module):
    """A layer holds it as `lora_rows`, so that it counts as a part of the adapter. Tied layers share one.

    Attributes:
        default: The rows, under the name of peft's first adapter.
    """

    places: Tensor

    def __init__(self, ids: Sequence[int], weight: Tensor) -> None:
        super().__init__()
        self.ids, self.is_on = list(ids), True
        self.default = nn.Parameter(torch.empty(len(ids), weight.shape[1], device=weight.device))
        self.register_buffer("places", torch.tensor(self.ids), persistent=False)

    def attach(self, layer: nn.Module) -> None:
        layer.lora_rows = self
        layer.forward = partial(self._embed if isinstance(layer, nn.Embedding) else self.project, layer, layer.forward)

    def _embed(self, layer: Any, usual: Callable[..., Tensor], tokens: Tensor) -> Tensor:
        """The rows go through the layer's own forward, which may scale them."""
        if not self.is_on:
            return usual(tokens)
        is_new, numbers = (tokens[..., None] == self.places).max(-1)
        weight, padding = layer.weight, layer.padding_idx
        layer._parameters["weight"], layer.padding_idx = self.default.to(weight.dtype), None
        try:
            new = usual(numbers)
        finally:
            layer._parameters["weight"], layer.padding_idx = weight, padding
        return torch.where(is_new[..., None], new, usual(tokens))

    def project(self, layer: Any, usual: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        logits = usual(hidden)
        if not self.is_on:
            return logits
        bias = None if layer.bias is None else layer.bias[self.places]
        return logits.index_copy(
            -1, self.places, F.linear(hidden, self.default.to(hidden.dtype), bias).to(logits.dtype)
        )


def rows_in(layer: nn.Module) -> TokenRows | None:
    rows = layer._modules.get("lora_rows")
    return rows if isinstance(rows, TokenRows) else None


def token_rows(model: nn.Module) -> dict[str, TokenRows]:
    """Return the rows by the name of their layer."""
    return {name: rows for name, layer in model.named_modules() if (rows := rows_in(layer))}
