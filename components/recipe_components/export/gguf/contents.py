"""What a GGUF file of a run's model, or of its adapter, holds."""

from typing import Any, NamedTuple

from recipe_components.adapters.merging import adapted_weights
from recipe_components.building.built_model import NamedWeights
from recipe_components.export.gguf.families import FAMILIES, Metadata, model_metadata, problems_of
from recipe_components.export.gguf.rope import rope_tensors
from recipe_components.export.gguf.tensors import EMBEDDING, Part, UnknownWeight, adapter_tensors, parts_of
from recipe_components.export.gguf.vocabulary import UnknownTokenizer, vocabulary_metadata
from recipe_components.export.trained import Trained
from recipe_components.models.info import text_config
from recipe_components.traits import CLASSIFIER, SEES_IMAGES
from recipe_engine import RecipeError
from recipe_engine.errors import some

MODEL_FILE, ADAPTER_FILE, BASE_FILE = "model.gguf", "adapter.gguf", "base.gguf"


class Contents(NamedTuple):
    """`parts` says how the tensors are made from the model's weights."""

    metadata: Metadata
    tensors: NamedWeights
    parts: dict[str, Part]


def model_contents(trained: Trained, merge: bool) -> Contents:
    config, weights = _checked_config(trained), trained.model.named_weights(merge)
    try:
        parts = parts_of(weights, config)
        metadata = model_metadata(config) | vocabulary_metadata(trained, parts[EMBEDDING].shape[0])
    except (UnknownTokenizer, UnknownWeight) as error:
        raise _refusal(trained, str(error)) from error
    return Contents(metadata, rope_tensors(config) | {name: part.of(weights) for name, part in parts.items()}, parts)


def adapter_contents(trained: Trained, base: Contents) -> Contents:
    config = trained.model.adapter_configs["default"]
    layers = {name: own[0] for name, own in adapted_weights(trained.model.module).items()}
    places = {part.source for name, part in base.parts.items() if name != EMBEDDING and len(part.shape) == 2}
    beyond = [*(config.modules_to_save or ()), *trained.model.trained_beside_adapter(), *sorted(layers.keys() - places)]
    beyond += ["the rows of new tokens"] if config.trainable_token_indices else []
    if config.use_dora or config.lora_bias or config.bias != "none":
        beyond = ["DoRA's lengths" if config.use_dora else "biases"]
    if beyond:
        raise RecipeError(f"--format gguf: a GGUF LoRA has no place for {some(beyond)}. Add --merge.")
    metadata = {
        "general.architecture": base.metadata["general.architecture"],
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(config.lora_alpha),
    }
    return Contents(metadata, adapter_tensors(layers, base.parts, config.lora_alpha), {})


def _checked_config(trained: Trained) -> Any:
    config, recipe = text_config(trained.model.module), trained.recipe
    if recipe.provides(SEES_IMAGES) or recipe.provides(CLASSIFIER):
        raise _refusal(trained, "it sees images" if recipe.provides(SEES_IMAGES) else "it is a classifier")
    if (kind := getattr(config, "model_type", None)) not in FAMILIES:
        own = f"its type is {kind or type(trained.model.module).__name__}"
        raise _refusal(trained, f"{own}, and those that are written here are {', '.join(FAMILIES)}")
    if problems := list(problems_of(config)):
        raise RecipeError(
            f"--format gguf: llama.cpp would not compute what this {kind} does, because {' and '.join(problems)}. "
            "Export it with --format hf."
        )
    return config


def _refusal(trained: Trained, reason: str) -> RecipeError:
    merging = " --merge" if trained.model.adapter_configs else ""
    return RecipeError(
        f"--format gguf cannot write this model: {reason}. llama.cpp's own converter may know it:",
        f"  recipe-run export RUN --to DIR{merging}",
        "  python convert_hf_to_gguf.py DIR --outfile model.gguf  # in a clone of llama.cpp",
    )
