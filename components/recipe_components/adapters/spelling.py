"""The keys of an adapter's file, spelt so that peft's loader arrives at the model's own names.

peft renames each key as transformers renames those of a checkpoint. In a few families that spoils a name which is right
already, and the weight is dropped with a mere warning. There the key is written as the checkpoint has it.
"""

from collections.abc import Iterable
from typing import Any

from torch import nn

# peft's files name tensors as its wrapper model does. We adapt the model in place, so that its names stay stable.
PREFIX = "base_model.model."


def spellings(model: nn.Module, keys: Iterable[str]) -> dict[str, str | None]:
    """Return the keys that peft would spoil, each with one that it would turn into it, or None if there is none."""
    from transformers import PreTrainedModel
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    def renamed(key: str, rules: list[Any]) -> str:
        return rename_source_key(key, rules, [])[0]

    found = get_model_conversion_mapping(model, add_legacy=False) if isinstance(model, PreTrainedModel) else []
    rules = [rule for rule in found if type(rule) is WeightRenaming]
    # It lets a key be of which the rules would only cut the beginning off.
    spoilt = [key for key in keys if ".lora_" in key and not key.endswith(renamed(key, rules))]
    undoing = [rule.reverse_transform() for rule in reversed(rules)] if spoilt else []
    ways = [undoing, *([rule] for rule in undoing)]
    return {key: next((own for way in ways if renamed(own := renamed(key, way), rules) == key), None) for key in spoilt}


def respelt(model: nn.Module, tensors: dict[str, Any], own: Iterable[str] | None = None) -> dict[str, Any]:
    """Respell the keys of tensors: all of them, or those that are among the adapter's `own`."""
    found = spellings(model, tensors if own is None else own)
    return {found.get(key) or key: value for key, value in tensors.items()}
