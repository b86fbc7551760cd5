"""Any causal language model that transformers knows."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipe_components.models.hub import fetch, hub_errors, weight_files
from recipe_components.models.identity import identify_model
from recipe_components.models.info import context_in
from recipe_components.models.on_meta import built_on_meta, follow_dtype_plan
from recipe_components.models.pretrained import Pretrained
from recipe_components.models.random_weights import RandomWeights
from recipe_components.models.weights import Weights, load_weights
from recipe_engine import Mesh, OptionError, Recipe
from recipe_engine.config.values import NameOrPath
from recipe_engine.declarations import ContextLength
from recipe_engine.errors import suggest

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
    auto_class = "AutoModelForCausalLM"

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
        reads_weights: bool = True,
    ) -> None:
        from transformers import GenerationConfig

        self.device = mesh.device
        name = pretrained_model_name_or_path
        hub = {"revision": revision, "cache_dir": cache_dir, "trust_remote_code": trust_remote_code}
        self.adjust(settings := _read_config(name, config, hub))
        self.file_dtype = settings.dtype if name else None
        self.module = _build_on_meta(self.auto_class, settings, mesh.dtype, attn_implementation, hub)
        self.weights: Weights
        if name is None or not reads_weights:
            self.module.name_or_path = ""
            self.weights = RandomWeights(self.module, seed)
            return
        with hub_errors(_NAME, name):
            files = weight_files(name, hub)
            if found := fetch(name, "config.json", hub):
                document = json.loads(found.read_bytes())
                self.pretrained = Pretrained(found.parent, document, _read_config(name, None, hub))
            if self.module.can_generate() and (generation := fetch(name, "generation_config.json", hub)):
                self.module.generation_config = GenerationConfig.from_pretrained(generation.parent)
        self.weights = self.read_weights(files)

    def adjust(self, config: Any) -> None:
        """A subclass may change the config before the model is built."""

    def read_weights(self, files: list[Path]) -> Weights:
        from recipe_components.models.pretrained_weights import PretrainedWeights

        return PretrainedWeights(self.module, files)

    def load(self, model: nn.Module) -> None:
        load_weights(model, self.weights, self.device)

    identify = staticmethod(identify_model)

    @staticmethod
    def context_length(options: Mapping[str, Any]) -> ContextLength | None:
        hub = {key: options.get(key) for key in ("revision", "cache_dir")}
        hub["trust_remote_code"] = bool(options.get("trust_remote_code"))
        try:
            return context_in(_read_config(options.get(_NAME), options.get("config"), hub).get_text_config())
        except OptionError:  # It is reported when the model is built, after the data's own faults.
            return None

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        name, config = options.get(_NAME), options.get("config")  # A subclass may lack either.
        if name is None and config is None:
            yield OptionError("", f"needs {_NAME}, or a config for random weights.")
        elif name is not None and isinstance(config, str):
            yield OptionError("config", f"names a second model. Keep {_NAME} for its weights, or this for random ones.")
        elif name is None and isinstance(config, dict):
            try:
                _new_config(config)
            except OptionError as error:
                yield error


def auto_class_of(recipe: Recipe) -> str:
    """Name the auto class of transformers that loads a run's result."""
    kind = recipe.specs["model"].kind
    return (kind if kind and issubclass(kind, CausalLM) else CausalLM).auto_class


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


def _build_on_meta(auto_class: str, config: Any, dtype: torch.dtype, attention: str | None, hub: dict[str, Any]) -> Any:
    import transformers

    options = {"attn_implementation": attention} if attention else {}
    if hub["trust_remote_code"] and auto_class in getattr(config, "auto_map", {}):
        options |= {key: value for key, value in hub.items() if value and key != "trust_remote_code"}
    build = partial(getattr(transformers, auto_class).from_config, config, trust_remote_code=hub["trust_remote_code"])
    return follow_dtype_plan(built_on_meta(partial(build, dtype=dtype, **options)), dtype)
