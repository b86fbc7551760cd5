"""A config.json from a GGUF file's metadata, with llama.cpp's defaults for what the file leaves out.

transformers can make one too, but it passes over RoPE scaling, so that the model differs from llama.cpp's in silence.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from recipe_components.formats.format import refusal
from recipe_components.formats.gguf_header import AGAIN, Entry, Metadata
from recipe_engine import OptionError

_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen2moe": "qwen2_moe",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
    "phi2": "phi",
    "phi3": "phi3",
}
# llama.cpp knows a Gemma of 27B by its depth, and scales its attention otherwise.
_DEPTH_OF_27B = {"gemma2": 46, "gemma3_text": 62}
_USUAL_YARN = {"beta_fast": 32, "beta_slow": 1, "attn_factor": 1, "ext_factor": 1, "log_multiplier": 0}
_WHOLE_NUMBERS = ("_length", "_count", "_count_kv", "_window", "_pattern")
_SAFETENSORS = "Name the model's safetensors checkpoint instead."


class _Keys:
    """The metadata of one architecture."""

    def __init__(self, metadata: Metadata, architecture: str) -> None:
        self.prefix = f"{architecture}."
        self.values = {
            key.removeprefix(self.prefix): own for key, own in metadata.items() if key.startswith(self.prefix)
        }

    def number(self, key: str, default: Any = None) -> Any:
        """Return a number that is not negative. One with no default must be positive."""
        value = self.values.get(key, default)
        if isinstance(value, list) and value:
            if any(own != value[0] for own in value[1:]):
                raise _unlike(f"{key} differs from block to block")
            value = value[0]
        kind = int if key.endswith(_WHOLE_NUMBERS) else int | float
        if not isinstance(value, kind) or not 0 <= value < math.inf or (default is None and not value):
            raise self.unusable(key)
        return value

    def positive(self, key: str, default: float) -> Any:
        if not (value := self.number(key, default)):
            raise self.unusable(key)
        return value

    def unusable(self, key: str) -> OptionError:
        return refusal(f"a GGUF file that has no usable {self.prefix}{key}", AGAIN)


def _unlike(setting: str) -> OptionError:
    return refusal(f"a GGUF model whose {setting}, which cannot be followed here", _SAFETENSORS)


def config_of(metadata: Metadata, entries: Mapping[str, Entry]) -> dict[str, Any]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if (architecture := str(metadata.get("general.architecture"))) not in _TYPES:
        known = ", ".join(_TYPES)
        raise refusal(
            f"a GGUF file of the architecture {architecture}, and those that are read are {known}", _SAFETENSORS
        )
    if "token_embd.weight" not in entries:
        raise refusal("a GGUF file with no token_embd.weight", "Name a file that holds a whole model.")
    keys = _Keys(metadata, architecture)
    kind = "mixtral" if architecture == "llama" and keys.number("expert_count", 0) else _TYPES[architecture]
    width, heads = keys.number("embedding_length"), keys.number("attention.head_count")
    head_size = keys.positive("attention.key_length", width // heads)
    if keys.number("attention.value_length", head_size) != head_size:
        raise _unlike("keys and values differ in length")
    if not keys.number("attention.causal", True):
        raise _unlike("attention is not causal")
    if keys.number("block_count") > len(entries):  # Or millions of blocks would be built before one is missed.
        raise keys.unusable("block_count")
    config = {
        "model_type": kind,
        "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]],
        "dtype": _dtype(entries),
        "vocab_size": entries["token_embd.weight"].shape[0],
        "hidden_size": width,
        "num_hidden_layers": keys.number("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.positive("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": keys.number("context_length"),
        "tie_word_embeddings": "output.weight" not in entries,
        "rope_parameters": _rope(keys, entries, kind, head_size),
    }
    return config | _token_ids(metadata, config["vocab_size"]) | _of_the_family(keys, entries, config)


def _dtype(entries: Mapping[str, Entry]) -> str:
    kinds = {entry.kind for entry in entries.values()} - {"F32"}
    return "float32" if not kinds else "float16" if kinds == {"F16"} else "bfloat16"


def _token_ids(metadata: Metadata, size: int) -> dict[str, Any]:
    def within(*numbers: Any) -> list[int]:
        return list(dict.fromkeys(number for number in numbers if isinstance(number, int) and 0 <= number < size))

    named = {name: metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "padding", "eos", "eot", "eom")}
    ends = within(named["eos"], named["eot"], named["eom"], *metadata.get("tokenizer.ggml.eos_token_ids", ()))
    return {
        "bos_token_id": next(iter(within(named["bos"])), None),
        "pad_token_id": next(iter(within(named["padding"])), None),
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
    }


def _of_the_family(keys: _Keys, entries: Mapping[str, Entry], config: Mapping[str, Any]) -> dict[str, Any]:
    def outputs(name: str) -> int:
        if len(shape := entries[name].shape if name in entries else ()) < 2:
            raise refusal(f"a GGUF file that lacks the matrix {name}", "Convert the model with today's llama.cpp.")
        return shape[-2]

    kind, own = config["model_type"], {}
    if kind == "phi":
        own["layer_norm_eps"] = keys.number("attention.layer_norm_epsilon")
    else:
        own["rms_norm_eps"] = keys.number("attention.layer_norm_rms_epsilon")
    if not kind.endswith("_moe") or keys.number("feed_forward_length", 0):
        own["intermediate_size"] = keys.number("feed_forward_length")
    if kind == "llama":
        own |= {"attention_bias": "blk.0.attn_q.bias" in entries, "mlp_bias": "blk.0.ffn_up.bias" in entries}
    if kind == "mixtral":
        own |= {
            "num_local_experts": keys.number("expert_count"),
            "num_experts_per_tok": keys.number("expert_used_count"),
        }
    if kind.endswith("_moe"):
        own |= {"num_experts": keys.number("expert_count"), "num_experts_per_tok": keys.number("expert_used_count")}
        own |= {"moe_intermediate_size": outputs("blk.0.ffn_up_exps.weight"), "norm_topk_prob": kind == "qwen3_moe"}
    if kind == "qwen2_moe":
        own["shared_expert_intermediate_size"] = outputs("blk.0.ffn_up_shexp.weight")
        own["qkv_bias"] = "blk.0.attn_q.bias" in entries
    if kind == "phi3":
        # The model was trained with this window, though llama.cpp does not apply it.
        own["sliding_window"] = keys.number("attention.sliding_window", 0) or None
        own["original_max_position_embeddings"] = _original_length(keys)
    return own | (_of_gemma(keys, config) if kind in _DEPTH_OF_27B else {})


def _of_gemma(keys: _Keys, config: Mapping[str, Any]) -> dict[str, Any]:
    depth, rope, is_second = config["num_hidden_layers"], config["rope_parameters"], config["model_type"] == "gemma2"
    window = keys.number("attention.sliding_window", 4096 if is_second else 0)
    if isinstance(keys.values.get("attention.sliding_window_pattern"), list):  # llama.cpp would pass over it.
        raise _unlike("sliding_window_pattern is a list and not a period")
    period = keys.number("attention.sliding_window_pattern", 2 if is_second else 6)
    slides = [not period or (block + 1) % period for block in range(depth)]
    scalar = config["head_dim"]
    if depth == _DEPTH_OF_27B[config["model_type"]]:
        scalar = config["hidden_size"] // config["num_attention_heads"]
    own = {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and slide else "full_attention" for slide in slides],
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0 if is_second else 0) or None,
    }
    if not is_second:
        local = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", 10_000.0)}
        return own | {"rope_parameters": {"full_attention": rope, "sliding_attention": local}}
    if keys.number("rope.freq_base_swa", rope["rope_theta"]) != rope["rope_theta"]:
        raise _unlike("sliding blocks have a RoPE of their own")
    return own | {"attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0) or None}


def _original_length(keys: _Keys) -> int:
    return keys.number("rope.scaling.original_context_length", 0) or keys.number("context_length")


def _rope(keys: _Keys, entries: Mapping[str, Entry], kind: str, head_size: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", 10_000.0)}
    turned = keys.positive("rope.dimension_count", head_size)
    if kind in ("phi", "phi3"):
        share = turned / head_size  # transformers multiplies it back and rounds down.
        rope["partial_rotary_factor"] = share if int(share * head_size) == turned else math.nextafter(share, 1)
    elif turned != head_size:
        raise _unlike("RoPE turns only a part of each head")
    scaling = keys.values.get("rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1)) or 1
    is_scaled, gain = scaling not in ("none", "longrope") and factor != 1, keys.number("rope.scaling.attn_factor", 1.0)
    length, original = keys.number("context_length"), _original_length(keys)
    tables = {name: entries[name].stored.read().float() for name in entries if name.startswith("rope_")}
    if any(table.shape != (turned // 2,) or not table.log().isfinite().all() for table in tables.values()):
        raise refusal("a GGUF file whose RoPE factors do not fit its heads", AGAIN)
    longrope = {"rope_type": "longrope", "factor": max(length / original, 1.0), "attention_factor": gain}
    longrope["original_max_position_embeddings"] = original
    if not is_scaled and kind == "phi3" and tables.keys() == {"rope_factors_long.weight", "rope_factors_short.weight"}:
        return (
            rope
            | longrope
            | {f"{own}_factor": tables[f"rope_factors_{own}.weight"].tolist() for own in ("long", "short")}
        )
    if not is_scaled and kind in ("llama", "mixtral") and tables.keys() == {"rope_freqs.weight"} and gain == 1:
        divisors = tables["rope_freqs.weight"]
        # LongRoPE with one table for all lengths is the only type in transformers that takes any divisors.
        return rope | (
            _llama3(divisors, rope["rope_theta"])
            or longrope | dict.fromkeys(("long_factor", "short_factor"), divisors.tolist())
        )
    if tables or (is_scaled and (kind == "phi3" or scaling not in ("linear", "yarn"))):
        raise _unlike(f"RoPE is scaled by {' and '.join([*tables, *[str(scaling)] * is_scaled])}")
    if is_scaled and scaling == "yarn":
        if any(keys.number(f"rope.scaling.yarn_{key}", usual) != usual for key, usual in _USUAL_YARN.items()):
            raise _unlike("YaRN has a ramp or a gain of its own")
        rope |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
        return rope if gain == 1 else rope | {"attention_factor": gain * (1 + 0.1 * math.log(factor))}
    if gain != 1:
        raise _unlike("RoPE has an attn_factor without YaRN or LongRoPE")
    return rope | {"rope_type": "linear", "factor": factor} if is_scaled else rope


def _llama3(divisors: torch.Tensor, theta: float) -> dict[str, Any] | None:
    """Find the settings of Llama 3's RoPE from which the converter worked out what each frequency is divided by."""
    factor, count = round(float(divisors.max()), 4), len(divisors)
    turns_per_token = theta ** -(torch.arange(count) / count) / (2 * math.pi)
    for original in (8192, *(2**power for power in range(4, 20))):
        unscaled = ((original * turns_per_token - 1) / 3).clamp(0, 1)
        if torch.allclose(1 / divisors, unscaled + (1 - unscaled) / factor, rtol=1e-5, atol=0):
            ramp = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": original}
            return {"rope_type": "llama3", "factor": factor, **ramp}
    return None
