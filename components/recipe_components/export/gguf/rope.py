"""Rotary positions as llama.cpp takes them."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_EVERYWHERE = ("default", "dynamic", "linear", "yarn")
_ONLY_IN = {"llama3": ("llama", "mistral", "mixtral"), "longrope": ("phi3",)}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def _global(config: Any) -> dict[str, Any]:
    return config.rope_parameters.get("full_attention") or config.rope_parameters


def rope_problems(config: Any) -> Iterator[str]:
    rope, local = _global(config), config.rope_parameters.get("sliding_attention") or {}
    kind = rope.get("rope_type", "default")
    if kind not in _EVERYWHERE and config.model_type not in _ONLY_IN.get(kind, ()):
        yield f"its rope_type is {kind}"
    if local.get("rope_type", "default") != "default":
        yield "its sliding blocks scale their RoPE"
    if kind == "yarn" and any(rope.get(key) not in (None, usual) for key, usual in _YARN_DEFAULTS.items()):
        yield "its YaRN has a ramp of its own"


def rope_metadata(config: Any, head_size: int) -> dict[str, Any]:
    rope = _global(config)
    kind, share = rope.get("rope_type"), rope.get("partial_rotary_factor", 1) if "phi" in config.model_type else 1
    keys = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": int(head_size * share)}
    if local := config.rope_parameters.get("sliding_attention"):
        keys["rope.freq_base_swa"] = float(local["rope_theta"])
    if kind in ("yarn", "longrope"):
        original = keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        factor = rope.get("factor") or config.max_position_embeddings / original
        applied = 1 + 0.1 * math.log(factor) if kind == "yarn" else 1  # llama.cpp multiplies by this itself.
        keys["rope.scaling.attn_factor"] = float(_scaled(config)[1] / applied)
        rope = rope | {"factor": factor}
    if kind in ("linear", "yarn"):
        return keys | {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    return keys


def rope_tensors(config: Any) -> dict[str, Tensor]:
    """Return the factors that each frequency is divided by, if they differ from one to the next."""
    rope = _global(config)
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{own}.weight": torch.tensor(rope[f"{own}_factor"]).float() for own in ("long", "short")}
    if rope.get("rope_type") != "llama3":
        return {}
    scaled = _scaled(config)[0]
    return {"rope_freqs.weight": rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled}


def _scaled(config: Any) -> tuple[Tensor, float]:
    """Return transformers' own frequencies, and what it multiplies the rotation by."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind = {"layer_type": "full_attention"} if "full_attention" in config.rope_parameters else {}
    return ROPE_INIT_FUNCTIONS[_global(config)["rope_type"]](config, **kind)
