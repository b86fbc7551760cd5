"""What can be said against a layout from the recipe alone."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from recipe_components.traits import ADAPTER, COMPILED, PIPELINE_SCHEDULES, SHARED_TOKENS
from recipe_engine import OptionError, Recipe
from recipe_engine.config.traits import OWN_SYNC

# Their updates take sums over a whole matrix or the whole model, in ways that DTensor does not follow.
_NEED_WHOLE_WEIGHTS = (torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.SparseAdam)


def problems_with(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
    sizes, specs = recipe.axis_sizes, recipe.specs
    for option, axis in (("sequence_parallel", "tp_size"), ("pp_split", "pp_size")):
        if options[option] and sizes[axis] == 1:
            yield OptionError(option, f"has no effect without {axis}. Set that too, or remove this.")
    if options["pp_schedule"] != "1f1b" and sizes["pp_size"] == 1:
        yield OptionError("pp_schedule", "has no effect without pp_size. Set that too, or remove this.")
    elif options["pp_split"] and sizes["pp_size"] > 1:
        yield from _split_problems(len(options["pp_split"]), sizes["pp_size"], options["pp_schedule"])
    if options["mixed_precision"] and recipe.precision == "fp32":
        yield OptionError("mixed_precision", "has no effect in fp32. Set precision to bf16, or remove this.")
    if math.prod(sizes.values()) > 1 and (":" in recipe.device or recipe.device == "mps"):
        yield OptionError("", f"has several ranks, which cannot all use {recipe.device}. Use --device auto.")
    for axis, slot, trait in (("pp_size", "executor", PIPELINE_SCHEDULES), ("cp_size", "objective", SHARED_TOKENS)):
        if sizes[axis] > 1 and slot in specs and trait not in specs[slot].traits:
            yield OptionError(axis, f"needs an {slot} that provides `{trait}`. Use the default {slot}.")
    if sizes["cp_size"] > 1 and recipe.options_of(SHARED_TOKENS).get("attention_per_example") is False:
        yield OptionError("cp_size", "needs attention within each example. Remove objective.attention_per_example.")
    if sizes["cp_size"] > 1 and "model" in specs and specs["model"].options.get("attn_implementation"):
        yield OptionError("cp_size", "needs attention within each example. Remove model.attn_implementation.")
    peft = recipe.options_of(ADAPTER)
    for axis in ("dp_shard_size", "tp_size", "ep_size"):
        if sizes[axis] > 1 and "optimizer" in specs and (kind := specs["optimizer"].kind) in _NEED_WHOLE_WEIGHTS:
            name = kind and kind.__name__
            yield OptionError(axis, f"cuts weights up, and {name} needs them whole. Use dp_replicate_size, or AdamW.")
        if sizes[axis] > 1 and peft.get("dtype") == "bf16":
            yield OptionError(axis, "shards adapters in fp32 only. Remove peft.dtype, or use dp_replicate_size.")
    if sizes["ep_size"] > 1 and recipe.provides(OWN_SYNC):
        yield OptionError("ep_size", "mixes the replicas' gradients, which this optimizer must get apart. Remove it.")
    if sizes["tp_size"] > 1 and recipe.provides(COMPILED):
        yield OptionError("tp_size", "gives blocks that torch cannot compile for changing lengths. Use --compile null.")
    if sizes["tp_size"] > 1 and peft.get("use_dora"):
        yield OptionError("tp_size", "cuts the rows whose lengths DoRA needs. Use plain LoRA, or dp_shard_size.")
    if isinstance(config := specs["model"].options.get("config") if "model" in specs else None, dict):
        yield from size_problems(config, sizes)


def _split_problems(count: int, ranks: int, schedule: str) -> Iterator[OptionError]:
    if schedule == "1f1b" and count != ranks:
        yield OptionError("pp_split", f"lists {count} stages, and 1f1b needs one for each of the {ranks} ranks.")
    if schedule == "interleaved" and (count % ranks or count == ranks):
        yield OptionError("pp_split", f"lists {count} stages, and interleaved needs {2 * ranks}, {3 * ranks} or so on.")


def size_problems(config: Mapping[str, Any], sizes: Mapping[str, int]) -> Iterator[OptionError]:
    """Yield the sizes that do not divide the model's, from as much of its config as is known."""
    for axis, keys in (
        ("tp_size", ("num_attention_heads", "num_key_value_heads")),
        ("ep_size", ("num_local_experts", "num_experts", "n_routed_experts")),
    ):
        for key in keys:
            if isinstance(count := config.get(key), int) and count % sizes.get(axis, 1):
                yield OptionError(axis, f"is {sizes[axis]}, which does not divide the model's {key} ({count}).")
