"""The three parts of a model that sees images, under names that are the same for every architecture."""

from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from recipe_components.models.info import ModelInfo
from recipe_components.models.names import matches, select
from recipe_components.models.wrappers import all_but, decoder_name, in_wrapper, left_out_names

PARTS = ("vision_tower", "connector", "language_model")
# Some architectures keep the connector inside the tower.
_CONNECTOR_WORDS = ("merger", "projector")


def parts_of(model: Any) -> dict[str, list[str]]:
    """Return the names of each part's outermost modules and parameters, or nothing for any other kind of model."""
    if getattr(ModelInfo(model).config, "vision_config", None) is None or left_out_names(model):
        return {}
    names = {module: name for name, module in model.named_modules()}
    tower, decoder = names.get(model.get_encoder("image")), names.get(model.get_decoder())
    if not tower or not decoder or tower == decoder:
        return {}
    language = [decoder, *(names[head] for head in [model.get_output_embeddings()] if head is not None)]
    children = [f"{tower}.{name}" for name, _ in model.get_submodule(tower).named_children()]
    inside = [name for name in children if any(word in name.rpartition(".")[2] for word in _CONNECTOR_WORDS)]
    vision, connector = all_but(model, tower, inside), [*inside, *all_but(model, "", [tower, *language])]
    return dict(zip(PARTS, (vision, connector, language), strict=True))


def lies_in(name: str, paths: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{path}.") for path in paths)


def select_in(model: nn.Module, patterns: Iterable[str], names: Collection[str], option: str) -> list[str]:
    """Select names as `select` does, where a pattern may also be one of the model's parts."""
    parts, spelt_out = parts_of(model), []
    for pattern in without_towers(model, patterns, names):
        present = [path for path in parts.get(pattern, ()) if any(matches(path, name) for name in names)]
        spelt_out += present or [pattern]
    return select(spelt_out, names, option)


def without_towers(model: nn.Module, patterns: Iterable[str], names: Collection[str]) -> list[str]:
    """Drop the patterns that name only what has been left out of a wrapper, such as a frozen `vision_tower`.

    A full name in the language model's own class, such as `model.embed_tokens`, is given its name in the wrapper.
    """
    if not (absent := left_out_names(model)):
        return list(patterns)
    kept = []
    for pattern in (decoder_name(model) if own == "language_model" else own for own in patterns):
        if any(matches(pattern, name) for name in names):
            kept.append(pattern)
        elif pattern not in PARTS and not any(matches(pattern, name) for name in absent):
            kept.append(in_wrapper(model, pattern))
    return kept
