"""A language model inside a vision wrapper, trained on text in the wrapper's own class and without its towers."""

from typing import Any

from torch import nn

from recipe_components.models.info import head_of
from recipe_engine import RecipeError

WRAPPING_CLASS = "AutoModelForImageTextToText"


def is_wrapper(config: Any) -> bool:
    """Tell whether a checkpoint's own class has a causal language model as one of its parts."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    kind = type(config)
    if kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.is_encoder_decoder:
        return False
    own, bare = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind], MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None)
    is_saved_bare = bare not in (None, own) and bare.__name__ in (config.architectures or ())
    return (bare is None or config.get_text_config() is not config) and not is_saved_bare


def has_towers(config: Any) -> bool:
    """A few models with towers are causal language models in their own right."""
    return is_wrapper(config) or ("vision_config" in config.sub_configs and not config.is_encoder_decoder)


class LeftOut(nn.Module):
    """Takes the place of a part that text does not pass through.

    Attributes:
        names: Those of the modules and parameters that the part had, which patterns may still name.
    """

    def __init__(self, path: str, original: nn.Module) -> None:
        super().__init__()
        self.path, self.config = path, getattr(original, "config", None)
        self.names = [name for name, _ in (*original.named_modules(prefix=path), *original.named_parameters(path))]

    def forward(self, *args: Any, **kwargs: Any) -> None:
        raise RecipeError(
            f"The model called its {self.path}, which is left out to train on text. "
            "Set model._target_ to recipe_components.models.VisionLanguageModel."
        )


def leave_out_towers(model: Any) -> None:
    """Take out all but the language model, and freeze the little that must stay."""
    from transformers import PreTrainedModel

    kinds = {type(own) for name in model.config.sub_configs if (own := getattr(model.config, name, None)) is not None}
    kinds -= {type(model.config.get_text_config())}
    inner = model.get_decoder().named_modules(prefix=decoder_name(model))
    within = [name for name, own in inner if isinstance(own, PreTrainedModel) and type(own.config) in kinds]
    for path in (*beside(model), *(name for name in within if not any(name.startswith(f"{own}.") for own in within))):
        parent, _, name = path.rpartition(".")
        part = getattr(model.get_submodule(parent), name)
        # Gemma 3n looks every token up in the tables of its connectors too.
        has_table = isinstance(part, nn.Module) and any(isinstance(own, nn.Embedding) for own in part.children())
        if isinstance(part, nn.Module) and (isinstance(part, PreTrainedModel) or not has_table):
            model.set_submodule(path, LeftOut(path, part))
        else:
            part.requires_grad_(False)


def towers_of(model: nn.Module) -> list[str]:
    """Name the parts that have been left out."""
    return [module.path for module in model.modules() if isinstance(module, LeftOut)]


def in_wrapper(model: nn.Module, name: str) -> str:
    """Return the name in a wrapper of what the language model's own class calls `name`."""
    first, _, rest = name.partition(".")
    if first != "model" or not towers_of(model):
        return name
    decoder = decoder_name(model)
    return f"{decoder}.{rest}" if rest.partition(".")[0] in model.get_submodule(decoder)._modules else name


def left_out_names(model: nn.Module) -> list[str]:
    return [name for module in model.modules() if isinstance(module, LeftOut) for name in module.names]


def beside_language_model(model: nn.Module) -> list[str]:
    """Name what is left of a wrapper's other parts, if its towers have been left out."""
    return beside(model) if towers_of(model) else []


def decoder_name(model: Any) -> str:
    """Name the module that holds the embedding, the blocks and the last norm."""
    decoder = model.get_decoder()
    return next(name for name, module in model.named_modules() if module is decoder)


def trunk_name(model: Any) -> str:
    """Name the module in which the names of the config's plans for parallelism start."""
    return decoder_name(model) if towers_of(model) else model.base_model_prefix


def beside(model: Any) -> list[str]:
    """Name the outermost modules and parameters that are no part of the language model."""
    own = (model.get_decoder(), model.get_input_embeddings(), head_of(model))
    return all_but(model, "", [name for name, module in model.named_modules() if any(module is item for item in own)])


def all_but(model: nn.Module, path: str, others: list[str]) -> list[str]:
    """Name the outermost modules and parameters under `path` that lie in none of the `others`."""
    module, prefix = model.get_submodule(path), f"{path}.".lstrip(".")
    if path in others or next(module.parameters(), None) is None:
        return []
    if not any(other.startswith(prefix) for other in others):
        return [path]
    inner = (own for name, _ in module.named_children() for own in all_but(model, prefix + name, others))
    return [*(prefix + name for name, _ in module.named_parameters(recurse=False)), *inner]
