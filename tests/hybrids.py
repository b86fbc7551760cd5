"""Tiny models with state-space, linear attention or short convolution layers."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_SMALL = {"vocab_size": 259, "hidden_size": 32, "num_hidden_layers": 2, "bos_token_id": 1, "eos_token_id": 2}
_BASE = _SMALL | {"pad_token_id": 0, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = _BASE | _LINEAR | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN_EXPERTS = _EXPERTS | {"shared_expert_intermediate_size": 16, "head_dim": 32}
_CONV = _BASE | {"layer_types": ["conv", "full_attention"]}
_LATENT = {"kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8, "num_key_value_heads": 4}
_KIMI = _BASE | _LINEAR | _LATENT | {"linear_head_dim": 8, "linear_num_heads": 2, "mlp_layer_types": ["dense"] * 2}
_ZAMBA = _BASE | {"num_key_value_heads": 4, "mamba_d_state": 4, "n_mamba_heads": 2, "num_hidden_layers": 3}
_ZAMBA |= {"layers_block_type": ["linear_attention", "hybrid", "hybrid"]}

HYBRIDS = {
    "bamba": _BASE | _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _BASE | _MAMBA | {"mamba_d_ssm": 64},
    "falcon_mamba": _SMALL | {"state_size": 4},
    "granitemoehybrid": _BASE | _MAMBA | _LINEAR | {"num_local_experts": 4, "shared_intermediate_size": 16},
    "jamba": _BASE | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "mamba_d_state": 4},
    "kimi_linear": _KIMI,
    "lfm2": _CONV | {"conv_bias": True},
    "lfm2_moe": _CONV | _EXPERTS | {"num_dense_layers": 1},
    "mamba": _SMALL | {"state_size": 4},
    "mamba2": _SMALL | {"num_heads": 4, "head_dim": 16, "state_size": 4, "n_groups": 1, "chunk_size": 8},
    "minimax": _BASE | _LINEAR | {"num_local_experts": 4, "block_size": 16},
    "nemotron_h": _BASE
    | {"layers_block_type": ["linear_attention", "full_attention"], "head_dim": 8, "ssm_state_size": 4}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "chunk_size": 8},
    "olmo_hybrid": _DELTA,
    "qwen3_5_moe_text": _DELTA | _QWEN_EXPERTS,
    "qwen3_5_text": _DELTA | {"head_dim": 32},
    "qwen3_next": _DELTA | _QWEN_EXPERTS,
    "recurrent_gemma": _BASE | {"block_types": ["recurrent", "attention"], "lru_width": 32},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"chunk_size": 8},
}


def tiny_model(model_type, settings, **options):
    """The same weights at each call, of which no two norms or biases are alike."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings), **options)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model
