"""Adapters in peft's own folder format."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from recipe_components.models.hub import hub_errors
from recipe_components.models.parts import lies_in
from recipe_components.parallel.stages import parts_elsewhere
from recipe_components.storage.safetensors_files import write_safetensors
from recipe_engine import OptionError
from recipe_engine.errors import first_line, some

# peft's files name tensors as its wrapper model does. We adapt the model in place, so that its names stay stable.
PREFIX = "base_model.model."


def read_adapter_config(name: str) -> Any:
    from peft import LoraConfig, PeftConfig

    with hub_errors("adapter_path", name):
        config = PeftConfig.from_pretrained(name)
    if type(config) is not LoraConfig:
        raise OptionError("adapter_path", f"holds a {type(config).__name__}, and only LoRA and DoRA can be continued.")
    if config.init_lora_weights not in (True, False, "gaussian"):
        remedy = "Convert it to a plain LoRA with peft first."
        raise OptionError("adapter_path", f"was made with {config.init_lora_weights}, which alters the base. {remedy}")
    config.inference_mode = False
    return config


def load_adapter_weights(model: Any, name: str) -> None:
    from peft import load_peft_weights, set_peft_model_state_dict

    try:
        with hub_errors("adapter_path", name):
            stored = load_peft_weights(name, device="cpu")
        named, elsewhere = {key.removeprefix(PREFIX): value for key, value in stored.items()}, parts_elsewhere(model)
        here = {key: value for key, value in named.items() if not lies_in(key, elsewhere)}
        result = set_peft_model_state_dict(model, here)
    except (RuntimeError, KeyError, SafetensorError) as error:
        detail = " ".join(str(error).splitlines()[1:2]).strip() or first_line(error)
        raise OptionError("adapter_path", f"does not fit this model: {detail}") from error
    if misfits := [*result.unexpected_keys, *(key for key in result.missing_keys if "lora_" in key)]:
        raise OptionError("adapter_path", f"does not fit this model: only one of the two has {some(misfits)}.")


def save_adapter(tensors: Mapping[str, torch.Tensor], config: Any, folder: Path, dtype: torch.dtype | None) -> None:
    named = {PREFIX + key: value for key, value in tensors.items()}
    casts = {name: dtype for name, value in named.items() if dtype and value.is_floating_point()}
    write_safetensors(named, folder / "adapter_model.safetensors", casts)
    config = deepcopy(config)
    config.inference_mode = True
    config.save_pretrained(folder)
