"""The tensors of a GGUF file under the keys, and with the values, of the checkpoint that it was converted from."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from recipe_components.formats.format import Tensors, refusal
from recipe_components.formats.gguf_blocks import Blocks, in_halves
from recipe_components.formats.gguf_header import AGAIN, Entry
from recipe_components.storage.packed import packed_matrix
from recipe_components.storage.tensor_files import StoredTensor, on_demand

# The gguf package maps many keys to each of its names, and cannot tell which one a model has.
_ENDS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_QKV = {f"attn_{own}": f"self_attn.{own}_proj" for own in "qkv"}
_ATTENTION = _NORMS | _QKV | {"attn_output": "self_attn.o_proj"}
_QK_NORMS = {f"attn_{own}_norm": f"self_attn.{own}_norm" for own in "qk"}
_SIDES = ("gate", "down", "up")
_MLP = {f"ffn_{own}": f"mlp.{own}_proj" for own in _SIDES}
_EXPERTS = {f"ffn_{own}_exps": f"mlp.experts.{{}}.{own}_proj" for own in _SIDES} | {"ffn_gate_inp": "mlp.gate"}
_SHARED = {f"ffn_{own}_shexp": f"mlp.shared_expert.{own}_proj" for own in _SIDES}
_MIXTRAL = {f"ffn_{own}_exps": f"block_sparse_moe.experts.{{}}.w{number}" for number, own in enumerate(_SIDES, 1)}
_GEMMA2 = _ATTENTION | _MLP | {"post_attention_norm": "post_attention_layernorm"}
_GEMMA2 |= {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_PHI = {"attn_norm": "input_layernorm", "attn_output": "self_attn.dense", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
_PHI3 = {"attn_qkv": "self_attn.qkv_proj", "attn_output": "self_attn.o_proj", "ffn_up": "mlp.gate_up_proj"}
_MODULES = {
    "llama": _ATTENTION | _MLP,
    "mixtral": _ATTENTION | _MIXTRAL | {"ffn_gate_inp": "block_sparse_moe.gate"},
    "qwen2": _ATTENTION | _MLP,
    "qwen2_moe": _ATTENTION | _EXPERTS | _SHARED | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"},
    "qwen3": _ATTENTION | _QK_NORMS | _MLP,
    "qwen3_moe": _ATTENTION | _QK_NORMS | _EXPERTS,
    "gemma": _ATTENTION | _MLP,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2 | _QK_NORMS,
    "phi": _QKV | _PHI | {"output_norm": "model.final_layernorm"},
    "phi3": _NORMS | _PHI3 | {"ffn_down": "mlp.down_proj"},
}
_BIASES = {
    "llama": {*_QKV, "attn_output", *_MLP},
    "qwen2": _QKV,
    "qwen2_moe": _QKV,
    "phi": {*_MODULES["phi"], "output"},
}
_IN_THE_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


def checkpoint_tensors(entries: Mapping[str, Entry], config: Mapping[str, Any]) -> Tensors:
    """Each expert gets keys of its own, as in published checkpoints."""
    tensors: Tensors = {}
    kind = config["model_type"]
    modules = _ENDS | _MODULES[kind]
    for name, entry in _unfused(entries, config):
        found = re.fullmatch(r"(?:blk\.(\d{1,9})\.)?(\w+)\.(weight|bias)", name)
        block, module, role = found.groups() if found else (None, "", "")
        is_placed = module in _ENDS if block is None else int(block) < config["num_hidden_layers"]
        if module not in modules or not is_placed or (role == "bias" and module not in _BIASES.get(kind, ())):
            raise refusal(f"a GGUF file with the tensor {name}, for which transformers' {kind} has no place")
        key = f"{'' if block is None else f'model.layers.{block}.'}{modules[module]}.{role}"
        if len(entry.shape) not in ((3,) if module.endswith("_exps") else (1, 2)):
            raise refusal(f"a GGUF file in which {name} has the shape {list(entry.shape)}", AGAIN)
        if module.endswith("_exps"):
            tensors |= {key.format(own): _tensor(_expert(entry, own)) for own in range(entry.shape[0])}
        elif module in ("attn_q", "attn_k") and kind in ("llama", "mixtral"):
            if entry.shape[0] % config["head_dim"] or config["head_dim"] % 2:
                raise refusal(f"a GGUF file in which {name} does not consist of whole heads", AGAIN)
            tensors[key] = _tensor(entry, config["head_dim"])
        elif module.endswith("norm") and kind.startswith("gemma"):
            tensors[key] = on_demand(partial(_less_one, _tensor(entry)), torch.float32, entry.shape)
        elif module == "ffn_gate_inp_shexp":  # llama.cpp holds a single row as a vector.
            tensors[key] = replace(_tensor(entry), shape=(1, entry.shape[-1]))
        else:
            tensors[key] = _tensor(entry)
    return tensors


def _unfused(entries: Mapping[str, Entry], config: Mapping[str, Any]) -> Iterator[tuple[str, Entry]]:
    """Files of the first Phi-2 have q, k and v in one tensor."""
    for name, entry in entries.items():
        if ".attn_qkv." in name and config["model_type"] == "phi":
            queries, keys = (config["head_dim"] * config[f"num_{own}_heads"] for own in ("attention", "key_value"))
            if entry.shape[0] != queries + 2 * keys:
                raise refusal(f"a GGUF file in which {name} does not consist of whole heads", AGAIN)
            edges = {"q": (0, queries), "k": (queries, queries + keys), "v": (queries + keys, entry.shape[0])}
            for own, (start, stop) in edges.items():
                rows = entry.stored.rows(start, stop)
                yield name.replace("qkv", own), Entry(entry.kind, (rows.shape[0], *entry.shape[1:]), rows)
        elif name not in _IN_THE_CONFIG:
            yield name, entry


def _expert(stack: Entry, number: int) -> Entry:
    return Entry(
        stack.kind, stack.shape[1:], replace(stack.stored.rows(number, number + 1), shape=stack.stored.shape[1:])
    )


def _tensor(entry: Entry, head_size: int | None = None) -> StoredTensor:
    stored = entry.stored
    if entry.is_quantized:
        if len(entry.shape) != 2:
            raise refusal("a GGUF file with a quantized vector, which llama.cpp does not write", AGAIN)
        return packed_matrix([stored], Blocks(entry.kind, head_size), entry.shape)
    return on_demand(lambda: in_halves(stored.read(), head_size), stored.dtype, stored.shape) if head_size else stored


def _less_one(norm: StoredTensor) -> Tensor:
    """Gemma multiplies by 1 + weight, and llama.cpp stores that sum."""
    return norm.read().float() - 1
