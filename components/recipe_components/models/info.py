"""The optional attributes of a model."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipe_components.models.pretrained import Pretrained
from recipe_engine.declarations import ContextLength, Declarations

# The types of RoPE whose frequencies follow the length of the input.
SCALED_BY_LENGTH = ("dynamic", "longrope")
_NEVER_MASKED = ("recurrent_gemma", "rwkv", "xlstm")


class ModelInfo(Declarations):
    """What an `nn.Module` may have. The last five are named as in transformers, whose models all have them.

    Attributes:
        new_modules: The names of modules that no file has, which LoRA trains in full.
        new_rows: For the embedding and the head by name, the rows of the tokens that the recipe adds.
        export_steps: Functions that are called with the result's folder once it is written.
        unrounded: Gives a context without quantized arithmetic, in which shortcuts are tried.
        block_patterns: Patterns that name its blocks, if those are not the members of its large lists of modules.
        tp_plan: For tensor parallelism, the style of each pattern of layers.
        name_or_path: Where its weights came from. Empty if they were drawn at random.
    """

    new_modules: Sequence[str] = ()
    new_rows: Mapping[str, Sequence[int]] = {}
    export_steps: Sequence[Callable[[Path], None]] = ()
    unrounded: Callable[..., AbstractContextManager[Any]] = nullcontext
    block_patterns: Sequence[str] | None = None
    tp_plan: Mapping[str, str] = {}
    name_or_path: str = ""
    config: Any = None
    generation_config: Any = None
    get_input_embeddings: Callable[[], nn.Module] | None = None
    get_output_embeddings: Callable[[], nn.Module | None] | None = None


class DeferredModelInfo(Declarations):
    """What a model on the meta device may have besides `module`, `weights` and `load`.

    Attributes:
        file_dtype: The type of the weights in its files, if it has files.
        pretrained: For a transformers model, the folder that a result is to be modelled on.
    """

    file_dtype: torch.dtype | None = None
    pretrained: Pretrained | None = None


def token_list(tokens: int | Sequence[int] | None) -> list[int]:
    """Read a setting such as `eos_token_id`, which may be one token, several or none."""
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def head_of(model: nn.Module) -> nn.Module | None:
    """Return the layer that makes the logits, if the model names one."""
    find = ModelInfo(model).get_output_embeddings
    return find() if find else None


def text_config(model: nn.Module) -> Any:
    """Return the config of the language model, which in a model that sees images is a part of the whole."""
    config = ModelInfo(model).config
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def context_in(config: Any) -> ContextLength | None:
    """Return a language model's context. A table of learned positions ends there, and rotary positions go on."""
    positions, rotation = (
        getattr(config, "max_position_embeddings", None) or 0,
        getattr(config, "rope_parameters", None),
    )
    if positions <= 0:
        return None
    if rotation and rotation.get("rope_type") in ("linear", "dynamic", "yarn"):  # Each stretches the trained length.
        trained = rotation.get("original_max_position_embeddings") or positions
        positions = max(positions, int(trained * (rotation.get("factor") or 1)))
    return ContextLength(positions, is_strict=not rotation)


def position_limit(model: nn.Module) -> int | None:
    """Return the length of a table of learned positions."""
    context = context_in(text_config(model))
    return context.tokens if context and context.is_strict else None


def sees_left_padding(model: nn.Module) -> bool:
    """Tell whether padding on the left reaches the model's recurrent state, in spite of an attention mask."""
    config = text_config(model)
    kind = getattr(config, "model_type", "")
    # LFM2 zeroes the padding only before it adds its biases.
    return kind in _NEVER_MASKED or (kind.startswith("lfm") and getattr(config, "conv_bias", False))


def has_fixed_rotation(model: nn.Module) -> bool:
    """Tell whether RoPE is the same at any length of input, which it is not with dynamic scaling or LongRoPE."""
    return fixed_rotation_length(model) == math.inf


def fixed_rotation_length(model: nn.Module) -> float:
    """Return the length of input up to which RoPE stays the same. Each type of layer may have its own settings."""
    config = text_config(model)
    settings = getattr(config, "rope_parameters", None) or {}
    lengths = [math.inf]
    for own in (settings, *(item for item in settings.values() if isinstance(item, Mapping))):
        if own.get("rope_type") == "longrope":
            lengths.append(own.get("original_max_position_embeddings") or 0)
        elif own.get("rope_type") == "dynamic":
            lengths.append(config.max_position_embeddings)
    return min(lengths)
