"""An adapted model's weights with the adapter added in, one at a time and by peft's own arithmetic."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from recipe_components.adapters.tokens import merged_tables
from recipe_components.models.names import stock_name
from recipe_components.models.packed_layers import dequantized, packed_forms
from recipe_components.models.placement import value_of
from recipe_components.models.token_rows import token_rows
from recipe_components.models.weights import Form
from recipe_components.storage.tensor_files import StoredTensor, on_demand
from recipe_engine import RecipeError


def lora_layers(model: nn.Module) -> dict[str, Any]:
    from peft.tuners.lora import LoraLayer

    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


def adapted_weights(model: nn.Module) -> dict[str, list[Any]]:
    """Return peft's layers by the stock name of the weight that they adapt."""
    adapters: dict[str, list[Any]] = defaultdict(list)
    for name, layer in lora_layers(model).items():
        adapters[stock_name(f"{name}.{_attribute(layer)}")].append(layer)
    return dict(adapters)


def merged_weights(model: Any) -> dict[str, Tensor | StoredTensor]:
    """Return the weights that the adapter changes or replaces, by their stock names."""
    config, forms = model.peft_config["default"], packed_forms(model)
    if config.lora_bias or (config.trainable_token_indices and not token_rows(model)):
        raise RecipeError("--merge: this adapter has biases or tokens of its own. Export it as it is, and use peft.")
    merged: dict[str, Tensor | StoredTensor] = {**merged_tables(model)}
    for name, layers in adapted_weights(model).items():
        form = forms.get(weight := _weight(layers[0]))
        merged[name] = on_demand(partial(_merge, layers, form), torch.float32, (form or weight).shape)
    copies = model.state_dict(keep_vars=True).items()
    return merged | {stock_name(name): tensor for name, tensor in copies if ".modules_to_save." in name}


def _attribute(layer: Any) -> str:
    return getattr(layer, "parameter_name", "weight")


def _weight(layer: Any) -> nn.Parameter:
    return getattr(layer.get_base_layer(), _attribute(layer))


@torch.no_grad()
def _merge(layers: list[Any], form: Form | None) -> Tensor:
    """Merge into a copy, because the weight may be tied to one that has no adapter."""
    base, attribute, original = layers[0].get_base_layer(), _attribute(layers[0]), _weight(layers[0])
    value = dequantized(original, form) if form else value_of(original)
    setattr(base, attribute, nn.Parameter(value.to(torch.float32, copy=True), requires_grad=False))
    try:
        for layer in layers:
            layer.merge()
            layer.merged_adapters.clear()
        return getattr(base, attribute)
    finally:
        setattr(base, attribute, original)
