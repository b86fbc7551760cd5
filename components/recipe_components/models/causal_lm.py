"""Any causal language model that transformers knows."""

import re
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from recipe_components.models.hub import fetch, hub_errors, weight_files
from recipe_components.models.random_weights import RandomWeights
from recipe_components.models.weights import Weights, load_weights
from recipe_engine.config.spec import Recipe
from recipe_engine.config.values import NameOrPath
from recipe_engine.errors import OptionError, suggest
from recipe_engine.mesh import Mesh

_NAME = "pretrained_model_name_or_path"


class CausalLM:
    """A Hugging Face causal language model. It is built on meta, and its weights are read one tensor at a time.

    Args:
        pretrained_model_name_or_path: A model on the hub, or a folder. Leave it out for random weights.
        config: With a pretrained model, settings of its config to change. Without one, the model to draw at random:
            `model_type` and settings, or the name or folder of a model whose shape to take.
        revision: A branch, tag or commit on the hub.
        cache_dir: Where downloads are kept.
        trust_remote_code: Let the model's repository run its own code.
        attn_implementation: One of transformers' attention kernels. By default, its choice.
    """

    free_on_resume = ("cache_dir",)

    def __init__(
        self,
        mesh: Mesh,
        seed: int,
        pretrained_model_name_or_path: NameOrPath | None = None,
        config: dict[str, Any] | NameOrPath | None = None,
        revision: str | None = None,
        cache_dir: Path | None = None,
        trust_remote_code: bool = False,
        attn_implementation: str | None = None,
    ) -> None:
        from transformers import GenerationConfig

        from recipe_components.models.pretrained_weights import PretrainedWeights

        self.device = mesh.device
        name = pretrained_model_name_or_path
        hub = {"revision": revision, "cache_dir": cache_dir, "trust_remote_code": trust_remote_code}
        self.module = _build_on_meta(_read_config(name, config, hub), mesh.dtype, attn_implementation, hub)
        self.weights: Weights
        if name is None:
            self.module.name_or_path = ""
            self.weights = RandomWeights(self.module, seed)
            return
        with hub_errors(_NAME, name):
            files = weight_files(name, hub)
            if generation := fetch(name, "generation_config.json", hub):
                self.module.generation_config = GenerationConfig.from_pretrained(generation.parent)
        self.weights = PretrainedWeights(self.module, files)

    def load(self, model: nn.Module) -> None:
        load_weights(model, self.weights, self.device)

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        name, config = options[_NAME], options["config"]
        if name is None and config is None:
            yield OptionError("", f"needs {_NAME}, or a config for random weights.")
        elif name is not None and isinstance(config, str):
            yield OptionError("config", f"names a second model. Keep {_NAME} for its weights, or this for random ones.")
        elif name is None and isinstance(config, dict):
            try:
                _new_config(config)
            except OptionError as error:
                yield error


def _read_config(name: str | None, config: dict[str, Any] | str | None, hub: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    changes = config if isinstance(config, dict) else {}
    source, option = (config, "config") if isinstance(config, str) else (name, _NAME)
    if source is None:
        return _new_config(changes)
    if (Path(source) / "adapter_config.json").is_file() and not (Path(source) / "config.json").is_file():
        raise OptionError(option, "holds an adapter. Name its base model here, and the adapter as peft.adapter_path.")
    with hub_errors(option, source):
        loaded, unknown = AutoConfig.from_pretrained(source, return_unused_kwargs=True, **hub, **changes)
    for key in changes.keys() & unknown.keys():
        raise _unknown_setting(key, loaded)
    if getattr(loaded, "quantization_config", None):
        raise OptionError(option, "is a quantized model, which cannot be trained. Name the full-precision one.")
    return loaded


def _new_config(settings: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    settings = dict(settings)
    model_type = str(settings.pop("model_type", ""))
    if model_type not in CONFIG_MAPPING:
        hint = suggest(model_type, CONFIG_MAPPING.keys())
        raise OptionError("config", f"needs a model_type that transformers knows, such as llama.{hint}")
    try:
        config = CONFIG_MAPPING[model_type](**settings)
    except Exception as error:  # Its validators raise types of their own.
        raise OptionError("config", f"was refused: {' '.join(str(error).split())}") from error
    # A config keeps whatever it is given. Many models read head_dim without declaring it.
    usual = CONFIG_MAPPING[model_type]()
    for key in settings:
        if key in vars(config) and not hasattr(usual, key) and key != "head_dim":
            raise _unknown_setting(key, usual)
    return config


def _unknown_setting(key: str, config: Any) -> OptionError:
    return OptionError(f"config.{key}", f"is not a setting of {type(config).__name__}.{suggest(key, config.to_dict())}")


class _LargeOnMeta(TorchFunctionMode):
    """A layer allocates its weight before registering it. Even untouched, that counts against a limit on memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty and (on_meta := func(*args, **(kwargs or {}) | {"device": "meta"})).numel() > 2**12:
            return on_meta
        return func(*args, **kwargs or {})


def _build_on_meta(config: Any, dtype: torch.dtype, attention: str | None, hub: dict[str, Any]) -> Any:
    """Parameters on meta, buffers real: many buffers, such as rotary frequencies, are in no file."""
    from transformers import AutoModelForCausalLM

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    options = {"attn_implementation": attention} if attention else {}
    if hub["trust_remote_code"] and "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        options |= {key: value for key, value in hub.items() if value and key != "trust_remote_code"}
    for allocation in (_LargeOnMeta(), nullcontext()):
        with nn.modules.module.register_module_parameter_registration_hook(to_meta), allocation:
            model = AutoModelForCausalLM.from_config(
                config, dtype=dtype, trust_remote_code=hub["trust_remote_code"], **options
            )
        others = (item for module in model.modules() for item in (*module.buffers(False), *vars(module).values()))
        if not any(isinstance(item, torch.Tensor) and item.is_meta for item in others):
            break
    # Some architectures name weights that must not be held in 16 bits.
    for pattern, wanted in model._get_dtype_plan(dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(wanted)
    return model
