"""A tiny random checkpoint of any of transformers' model types, made and checked by stock transformers alone."""

import copy
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

VOCABULARY, _MOST_WEIGHTS = 320, 40_000_000
# The settings whose names match get the value. The first pattern that matches counts.
_SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(de|en)coder_layers|depth": 4,
    r"hidden_size|d_model|n_embd|(word_)?emb(ed|edding)?_(dim|size|proj_dim)|dim|(out|attention)_hidden_size": 64,
    r"(text|vision|projection|output|input|mm)_(hidden_size|dim|embed_dim|embedding_size)|lru_width": 64,
    r"(moe|expert|shared)_.*(intermediate|hidden|ffn).*|.*_moe_intermediate_size": 32,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|n_inner|d_inner|d_ff|dff|dim_ff|mlp_dim": 96,
    r"(swa_)?(num_)?(global_)?(key_value|kv)_heads|num_query_groups": 2,
    r"(swa_)?num_(attention_)?heads|n_heads?|.*coder_attention_heads|attention_heads": 4,
    r"(.*_)?head_(dim|size)|d_head|dim_head|kv_channels|d_kv": 16,
    r"num_experts_per_tok.*|moe_(top_?)?k|top_k_experts|(num_)?experts_(top_k|per_token)|router_top_k": 2,
    r"(moe_)?num_(local_|routed_)?experts|n_routed_experts|zero_expert_num": 8,
    r"n_groups?|topk_group|num_expert_groups?|mamba_n_?groups|first_k_dense_replace|num_dense_layers": 1,
    r".*lora_rank|.*state_size|mamba_d_state|(mamba_)?chunk_size|rotary_dim|hidden_size_per_layer_input": 16,
    r"linear_num_.*heads|index_n_heads|o_groups": 4,
    r"mamba_(n|num)_heads": 8,
    r"mamba_d_head": 16,
    r"mamba_d_ssm": 128,
    r"base_channels|latent_channels|downsample_hidden_size": 32,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"ngram_vocab_size_(ratio|base)": 2,
}
# What the patterns cannot tell, by the type of a config or of a part of one.
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_BLT = {"hidden_size_global": 64}
_OWN: dict[str, dict[str, Any]] = {
    **{
        f"{name}_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}}
        for name in ("glm4v", "glm_ocr", "paddleocr_vl", "qwen2_vl", "qwen2_5_vl", "qwen2_5_omni")
    },
    "apertus1p5": {"image_token_offset": 300, "audio_token_offset": 310},
    "wavtokenizer_encoder": {"codebook_dim": 64, "codebook_size": 10},
    "radio": {"video_temporal_patch_size": 2},
    "apertus1p5_vision_tokenizer": {"codebook_size": 10},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "blt_local_decoder": _BLT,
    "blt_local_encoder": _BLT,
    "chameleon": {"vocabulary_map": {"<image>": 300, "IMGIMGAZ": 301}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {
        "attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32},
    },
    "deepseek_ocr2_text": {"num_hidden_layers": 4, "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {
        "hidden_size": 64,
        "num_attention_heads": 4,
        "adapter_input_size": 64,
        "adapter_out_dim": 64,
    },
    "dots3_note_vision_encoder": {
        "hidden_size": 64,
        "num_attention_heads": 4,
        "adapter_in_dim": 64,
        "adapter_out_dim": 64,
    },
    "emu3": {"vocabulary_map": {"<image>": 300, "<|extra_200|>": 301, "<|visual token 000000|>": 302}},
    "ernie4_5_vl_moe_text": {
        "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]},
        "moe_intermediate_size": [32, 32],
    },
    "glm4v_moe_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
    "glm5_next_text": {"qk_rope_head_dim": 0, "head_dim": 0},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "4/8",
        "spatial_target_layers": [0, 1, 2, 3],
    },
    "hunyuan_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 2, 2, 2]}},
    "kolibri1_1": {"kv_source_layers": ..., "index_layers": ..., "index_num_heads": 2},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"hidden_size": 64, "num_heads": 8, "head_dim": 16},
    "molmo2_adapter": {"vision_feature_layer": [1, 2]},
    "molmo3_adapter": {"vision_feature_layer": [1, 2]},
    "muse_spark_audio": {"hidden_sizes": (16, 16, 16, 16)},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 128,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4, "local_attn_chunk_length": 128},
    "step3p5": {"sliding_window": 16, "share_expert_dim": 32},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zamba2": {
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "attention_hidden_size": ...,
        "attention_head_dim": ...,
        "kv_channels": ...,
        "mamba_headdim": ...,
        "hybrid_layer_ids": ...,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def model_types() -> list[str]:
    causal, wrappers = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, _wrappers()
    return sorted({*causal, *wrappers})


def own_class(model_type: str) -> Any:
    """Return the auto class that loads a checkpoint of this type whole."""
    return AutoModelForImageTextToText if model_type in _wrappers() else AutoModelForCausalLM


def _wrappers() -> Any:
    return modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def save_tiny(model_type: str, folder: Path) -> None:
    """Save the first tiny model that stock transformers trains on text and loads again, or raise why none did."""
    errors = []
    for settings in _variants(model_type):
        try:
            return _save(own_class(model_type), CONFIG_MAPPING[model_type](**settings), folder)
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _save(kind: Any, config: Any, folder: Path) -> None:
    with torch.device("meta"):
        if kind.from_config(copy.deepcopy(config)).num_parameters() > _MOST_WEIGHTS:
            raise ValueError("its settings do not make it tiny")
    torch.manual_seed(0)
    model, tokens = kind.from_config(config, dtype=torch.float32).eval(), torch.randint(3, 259, (1, 40))
    with torch.no_grad():
        for parameter in model.parameters():  # So that nothing is zero, and no two norms are alike.
            parameter += 0.05 * torch.randn_like(parameter)
    # Reformer has a backward pass only in training mode, in which Molmo 2 would ask for further inputs.
    logits_of(model.train(config.model_type == "reformer"), tokens).sum().backward()
    logits = logits_of(model.eval(), tokens)
    model.save_pretrained(folder)
    assert logits.shape[:2] == tokens.shape and logits.isfinite().all(), "it gives no finite logits for each token"
    again = logits_of(kind.from_pretrained(folder), tokens)
    assert torch.allclose(again, logits, atol=1e-4), "it gives other logits when it is saved and loaded"


def logits_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens, use_cache=False).logits


def _variants(model_type: str) -> Iterator[dict[str, Any]]:
    for ways in itertools.product((False, True), repeat=3):
        yield _shrunk(CONFIG_MAPPING[model_type], None, _Ways(*ways))


class _Ways(NamedTuple):
    """Ways to shrink a config, of which each suits some types."""

    drops_lists: bool
    has_same_heads: bool
    fills_blanks: bool


def _shrunk(kind: Any, usual: Any, ways: _Ways) -> dict[str, Any]:
    own = _OWN.get(kind.model_type, {})
    usual = usual or kind()
    layers, settings = getattr(usual, "num_hidden_layers", None), {}
    for key, value in usual.to_dict().items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(part := vars(usual).get(key), transformers.PreTrainedConfig):
            named = {"model_type": part.model_type} if part.model_type else {}
            settings[key] = named | _shrunk(type(part), part, ways)
        elif size is not None and (ways.fills_blanks if value is None else type(value) is int and value > 0):
            settings[key] = 4 if ways.has_same_heads and "heads" in key and size == 2 else size
        elif re.search("drop|jitter", key) and type(value) is float:
            settings[key] = 0.0
        elif re.search("token_(id|index)$", key) and type(value) is int and value > 2:
            settings[key] = 1 if key[:3] in ("bos", "eos", "pad") else 260 + len(settings) % 60
        elif isinstance(value, list) and len(value) == layers and not ways.drops_lists:
            kinds = [item for at, item in enumerate(value) if item not in value[:at]]
            settings[key] = [size or item for item in (kinds[:1] * 4 + kinds)[-4:]]
        elif key == "is_decoder":
            settings[key] = True
    if "kv_lora_rank" in settings:
        settings |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "num_key_value_heads": 4}
        settings |= {"head_dim": 8} if "head_dim" in settings else {}
    if "kv_lora_rank" in settings and "partial_rotary_factor" in str(usual.to_dict().get("rope_parameters")):
        settings["head_dim"] = 16
    if sections := (getattr(usual, "rope_parameters", None) or {}).get("mrope_section"):
        count = int((4 if "kv_lora_rank" in settings else 8) * usual.rope_parameters.get("partial_rotary_factor", 1))
        parts = [count // len(sections)] * (len(sections) - 1)
        settings["rope_parameters"] = usual.rope_parameters | {"mrope_section": [*parts, count - sum(parts)]}
    return {key: value for key, value in (settings | copy.deepcopy(own)).items() if value is not ...}
