"""Has peft put an adapter's layers into a model, and leaves a config with which stock peft finds the same ones."""

from typing import Any

from torch import nn

from recipe_components.adapters.experts import adapt_by_token
from recipe_components.adapters.merging import adapted_weights, lora_layers
from recipe_components.models.experts import expert_stacks
from recipe_components.models.names import stock_name
from recipe_components.models.packed_layers import stacks_in_their_shapes
from recipe_engine import OptionError


def inject(config: Any, model: nn.Module, spells_out: bool) -> None:
    """Adapt the model in place.

    Args:
        spells_out: Name each target in full. peft shortens the names, and a reader would take some of the short ones
            for a tower's layers, or for experts whose rank is to be doubled.
    """
    from peft import inject_adapter_in_model
    from peft.tuners.lora import ParamWrapper

    dropout = config.lora_dropout
    if config.target_parameters or (expert_stacks(model) and not spells_out):
        config.lora_dropout = 0.0  # peft refuses any other beside a parameter, also when it loads the result.
    with stacks_in_their_shapes(model):
        inject_adapter_in_model(config, model)
    layers = lora_layers(model)
    for name, layer in layers.items():
        if isinstance(layer, ParamWrapper) and not adapt_by_token(layer) and dropout:
            raise OptionError("dropout", f"cannot reach the input of {stock_name(name)}. Set it to 0.")
        if dropout and not config.lora_dropout:
            layer.lora_dropout["default"] = nn.Dropout(dropout)
    if spells_out:
        config.target_modules = {name for name, layer in layers.items() if not isinstance(layer, ParamWrapper)}
        by_weight = adapted_weights(model).items()
        config.target_parameters = [name for name, own in by_weight if isinstance(own[0], ParamWrapper)] or None
