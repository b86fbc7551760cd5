"""Adapters in peft's own folder format."""

import logging
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from recipe_components.adapters.spelling import PREFIX, respelt
from recipe_components.adapters.tokens import rows_by_key
from recipe_components.models.hub import hub_errors
from recipe_components.models.parts import lies_in
from recipe_components.models.wrappers import in_wrapper, towers_of
from recipe_components.parallel.stages import parts_elsewhere
from recipe_components.storage.safetensors_files import write_safetensors
from recipe_engine import OptionError
from recipe_engine.errors import first_line, some

log = logging.getLogger(__name__)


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
    from peft import get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict

    try:
        with hub_errors("adapter_path", name):
            stored = load_peft_weights(name, device="cpu")
        named = {in_wrapper(model, key.removeprefix(PREFIX)): value for key, value in stored.items()}
        if lost := [key for key in named if lies_in(key, towers_of(model))]:
            log.warning(f"The model's towers are left out, and so is the adapter's {some(lost, 1)}.")
        absent, rows = [*parts_elsewhere(model), *towers_of(model)], rows_by_key(model)
        here = {key: value for key, value in named.items() if not lies_in(key, absent) and key not in rows}
        here = respelt(model, here, get_peft_model_state_dict(model, save_embedding_layers=False))
        here = {PREFIX + key if ".lora_" in key else key: value for key, value in here.items()}
        result = set_peft_model_state_dict(model, here)
        for key in rows.keys() & named.keys():
            rows[key].default.detach().copy_(named[key])
    except (RuntimeError, KeyError, SafetensorError) as error:
        detail = " ".join(str(error).splitlines()[1:2]).strip() or first_line(error)
        raise OptionError("adapter_path", f"does not fit this model: {detail}") from error
    missing = [key for key in result.missing_keys if "lora_" in key and ".lora_rows." not in key]
    if rows and read_adapter_config(name).trainable_token_indices:  # Otherwise the tokens are added only now.
        missing += [key for key in rows if key not in named]
    if misfits := [*result.unexpected_keys, *missing]:
        raise OptionError("adapter_path", f"does not fit this model: only one of the two has {some(misfits)}.")


def save_adapter(tensors: Mapping[str, torch.Tensor], config: Any, folder: Path, dtype: torch.dtype | None) -> None:
    named = {PREFIX + key: value for key, value in tensors.items()}
    casts = {name: dtype for name, value in named.items() if dtype and value.is_floating_point()}
    write_safetensors(named, folder / "adapter_model.safetensors", casts)
    config = deepcopy(config)
    config.inference_mode = True
    config.save_pretrained(folder)
