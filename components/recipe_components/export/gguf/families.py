"""The architectures that are written as GGUF, and their settings under llama.cpp's keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from recipe_components.export.gguf.rope import rope_metadata, rope_problems

Metadata = dict[str, Any]


@dataclass(frozen=True)
class Family:
    """How llama.cpp holds one of transformers' model types.

    Attributes:
        architecture: llama.cpp's name for it.
        interleaves: RoPE turns neighbouring rows of q and k there, and not the two halves of a head.
        is_gemma: Its norms are stored with their 1 added.
        needs_head: The head must be in the file even if it is tied to the embedding.
        has_free_head_size: The heads together need not be as wide as the model.
    """

    architecture: str
    interleaves: bool = False
    is_gemma: bool = False
    needs_head: bool = False
    has_free_head_size: bool = True


_LLAMA = Family("llama", interleaves=True)
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "qwen2": Family("qwen2", has_free_head_size=False),
    "qwen2_moe": Family("qwen2moe", needs_head=True, has_free_head_size=False),
    "qwen3": Family("qwen3"),
    "qwen3_moe": Family("qwen3moe"),
    "gemma": Family("gemma", is_gemma=True),
    "gemma2": Family("gemma2", is_gemma=True),
    "gemma3_text": Family("gemma3", is_gemma=True),
    "phi": Family("phi2", needs_head=True, has_free_head_size=False),
    "phi3": Family("phi3", has_free_head_size=False),
}
# llama.cpp knows a Gemma of 27B by its depth, and scales its attention otherwise.
_DEPTH_OF_27B = {"gemma2": 46, "gemma3_text": 62}
_WITH_WINDOWS = ("gemma2", "gemma3_text")


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def model_metadata(config: Any) -> Metadata:
    family, kind = FAMILIES[config.model_type], config.model_type
    own = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        **rope_metadata(config, head_size(config)),
    }
    if kind == "phi":
        own["attention.layer_norm_epsilon"] = float(config.layer_norm_eps)
    else:
        own["attention.layer_norm_rms_epsilon"] = float(config.rms_norm_eps)
    if kind == "mixtral":
        own |= {"expert_count": config.num_local_experts, "expert_used_count": config.num_experts_per_tok}
    if kind.endswith("_moe"):
        own |= {"expert_count": config.num_experts, "expert_used_count": config.num_experts_per_tok}
        own["expert_feed_forward_length"] = config.moe_intermediate_size
    if kind == "qwen2_moe":
        own["expert_shared_feed_forward_length"] = config.shared_expert_intermediate_size
    if kind in _WITH_WINDOWS:
        own |= {"attention.sliding_window": config.sliding_window, "attention.sliding_window_pattern": _period(config)}
        caps = {key: getattr(config, key) for key in ("attn_logit_softcapping", "final_logit_softcapping")}
        own |= {key: float(cap) for key, cap in caps.items() if cap}
    return {"general.architecture": family.architecture} | {
        f"{family.architecture}.{key}": value for key, value in own.items()
    }


def _period(config: Any) -> int:
    """Each period of blocks ends with one that attends to everything."""
    return [*config.layer_types, "full_attention"].index("full_attention") + 1


def problems_of(config: Any) -> Iterator[str]:
    """Name each setting under which llama.cpp would compute something else, and say nothing."""
    family, kind, heads = FAMILIES[config.model_type], config.model_type, config.num_attention_heads
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    is_gelu = family.is_gemma or kind == "phi"
    if activation not in (("gelu_pytorch_tanh", "gelu_new", "gelu") if is_gelu else ("silu", "swish")):
        yield f"its activation is {activation}"
    if not family.has_free_head_size and head_size(config) * heads != config.hidden_size:
        yield "its heads together are not as wide as hidden_size"
    if family is not _LLAMA and getattr(config, "attention_bias", False):
        yield "it has attention_bias"
    for key in ("qk_layernorm", "use_bidirectional_attention", "mlp_only_layers"):
        if getattr(config, key, None):
            yield f"it has {key}"
    if kind.endswith("_moe") and config.decoder_sparse_step != 1:
        yield "only some of its blocks have experts"
    if kind.endswith("_moe") and config.norm_topk_prob != (kind == "qwen3_moe"):
        yield f"its norm_topk_prob is {config.norm_topk_prob}"
    if kind in _WITH_WINDOWS:
        yield from _gemma_problems(config)
    yield from rope_problems(config)


def _gemma_problems(config: Any) -> Iterator[str]:
    is_27b = config.num_hidden_layers == _DEPTH_OF_27B[config.model_type]
    scalar = config.hidden_size // config.num_attention_heads if is_27b else head_size(config)
    if config.query_pre_attn_scalar != scalar:
        yield f"its query_pre_attn_scalar is not {scalar}"
    is_full = [(number + 1) % _period(config) == 0 for number in range(config.num_hidden_layers)]
    if is_full != [kind == "full_attention" for kind in config.layer_types]:
        yield "its layer_types do not repeat"
    is_capped = config.model_type == "gemma2"
    if bool(config.attn_logit_softcapping) != is_capped or (is_capped and not config.final_logit_softcapping):
        yield "its soft caps are not those of its family"


def caveats_of(config: Any) -> Iterator[str]:
    """Name what llama.cpp does otherwise only in long texts."""
    window, rope = getattr(config, "sliding_window", None), config.rope_parameters
    is_used = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and is_used and window < config.max_position_embeddings and config.model_type not in _WITH_WINDOWS:
        yield f"llama.cpp has no sliding window for this family, so it differs from the run beyond {window:,} tokens."
    if rope.get("rope_type") == "dynamic":
        yield f"llama.cpp has no dynamic RoPE, so it differs beyond {config.max_position_embeddings:,} tokens."
    if rope.get("rope_type") == "longrope":
        limit = rope["original_max_position_embeddings"]
        yield f"llama.cpp picks LongRoPE's factors by its context size. For shorter texts, keep that within {limit:,}."
