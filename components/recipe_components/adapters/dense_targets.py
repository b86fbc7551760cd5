"""LoRA's targets in a dense model, which peft finds itself and names as shortly as it can."""

from collections.abc import Collection
from typing import Any

from torch import nn

from recipe_components.adapters.merging import lora_layers
from recipe_components.models.blocks import find_blocks
from recipe_components.models.info import ModelInfo, head_of
from recipe_components.models.layers import has_matrix, is_linear
from recipe_components.models.names import matches, no_match, stock_name
from recipe_components.models.parts import lies_in, parts_of
from recipe_engine import OptionError

ALL_LINEAR = "all-linear"


def dense_targets(model: Any, patterns: list[str]) -> list[str]:
    """Spell out a part of a model that sees images as its linear layers but the head, and a denoiser's default."""
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    if not patterns and ModelInfo(model).block_patterns:
        blocks = list(find_blocks(model))
        return [name for name in linear if lies_in(name, blocks)]
    if not (parts := parts_of(model)):
        return patterns
    linear = [name for name in linear if model.get_submodule(name) is not model.get_output_embeddings()]
    layers = {part: [name for name in linear if lies_in(name, paths)] for part, paths in parts.items()}
    return [own for pattern in patterns for own in layers.get(pattern) or [pattern]]


def _layers_with_matrices(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if is_linear(module) or has_matrix(module)]


def covered_layers(model: nn.Module, patterns: list[str], excluded: Collection[str]) -> list[str]:
    """Name the layers that peft will adapt."""
    layers = {name: model.get_submodule(name) for name in _layers_with_matrices(model) if name not in excluded}
    if patterns:
        return [name for name in layers if any(matches(pattern, name) for pattern in patterns)]
    return [name for name, layer in layers.items() if is_linear(layer) and layer is not head_of(model)]


def for_peft(patterns: list[str], model: nn.Module) -> set[str]:
    """peft matches only the end of a layer's name, so any other pattern is spelt out as the layers that it covers."""
    layers = _layers_with_matrices(model)
    targets: set[str] = set()
    for pattern in patterns:
        covered = [name for name in layers if matches(pattern, name)]
        is_ending = all(f".{name}".endswith(f".{pattern}") for name in covered)
        targets.update([pattern] if is_ending else covered)
    return targets


def check_targets(model: nn.Module, config: Any, patterns: list[str], names: list[str]) -> None:
    """peft adapts the targets that it finds and says nothing of the rest. `names` are those from before it did."""
    adapted = [stock_name(name) for name in lora_layers(model)]
    for target in patterns:
        # peft turns the name of an expert's matrix into the fused parameter that holds it.
        is_fused = config.target_parameters and target not in config.target_modules
        if any(matches(target, name) for name in adapted) or (is_fused and target.isidentifier()):
            continue
        if not any(matches(target, name) for name in names):
            raise no_match(target, names, "target_modules")
        raise OptionError("target_modules", f"has `{target}`, where no adapter was or could be put.")
