"""Quantized copies of tiny models, and their values, both by each format's own library and without our readers.

transformers' FP8 and MXFP4 quantizers refuse to start without a GPU. So FP8 is written by the operation that the former
applies to each weight, and MXFP4 by torchao. Stock transformers reads both.
"""

import copy
import json
import shutil
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from tests.gguf_files import quantize_to_gguf, read_gguf

_LLAMA = {"model_type": "llama", "vocab_size": 259, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = {"head_dim": 16, "num_experts_per_tok": 2}
_QWEN3_MOE = _LLAMA | _EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 32}
_QWEN3_MOE |= {"norm_topk_prob": True}
_GPT2 = {"model_type": "gpt2", "vocab_size": 259, "n_embd": 64, "n_layer": 2, "n_head": 4, "bos_token_id": 1}
_GPT2 |= {"eos_token_id": 2, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}

_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
_BITSANDBYTES = {
    "bnb_nf4": _NF4,
    "bnb_nf4_double": _NF4 | {"bnb_4bit_use_double_quant": True},
    "bnb_fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"},
    "bnb_int8": {"load_in_8bit": True},
    "bnb_nf4_gpt2": _NF4,
}
_BLOCKS = {"weight_block_size": (16, 32)}
_FP8 = {
    "fp8": _BLOCKS,
    "fp8_tensor": {"weight_block_size": None, "activation_scheme": "static"},
    "fp8_ue8m0": _BLOCKS | {"scale_fmt": "ue8m0"},
    "fp8_moe": _BLOCKS,
    "fp8_moe_fused": _BLOCKS,
}
_INT4, _INT8 = {"num_bits": 4, "strategy": "group", "group_size": 16}, {"num_bits": 8, "strategy": "channel"}
_FLOAT8 = {"num_bits": 8, "type": "float"}


def _group(weights, targets=("Linear",), **others):
    return {"targets": list(targets), "weights": weights, **others}


_COMPRESSED = {
    "ct_int4": [_group(_INT4)],
    "ct_int4_asymmetric": [_group(_INT4 | {"symmetric": False})],
    "ct_int8": [_group(_INT8)],
    "ct_w8a8": [_group(_INT8 | {"strategy": "tensor", "symmetric": False}, input_activations={"num_bits": 8})],
    "ct_mixed": [_group(_INT4, ["re:.*mlp.(up|down)_proj"]), _group(_INT8 | {"symmetric": False}, ["re:.*[qv]_proj"])],
    "ct_fp8": [
        _group(
            _FLOAT8 | {"strategy": "block", "block_structure": [24, 40]},  # They divide no side of any matrix but 96.
            input_activations=_FLOAT8 | {"strategy": "token", "dynamic": True},
        )
    ],
    "ct_int4_moe": [_group(_INT4)],
}

KINDS = {kind: _QWEN3_MOE if "moe" in kind else _LLAMA for kind in (*_BITSANDBYTES, *_FP8, *_COMPRESSED)}
KINDS["bnb_nf4_gpt2"] = _GPT2
KINDS["mxfp4"] = _LLAMA | _EXPERTS | {"model_type": "gpt_oss", "num_local_experts": 4}
# K-quants need rows of 256. Those of down_proj are not, so they fall back to other types, as in many small models.
KINDS["gguf_q4_k"] = _LLAMA | {"hidden_size": 256, "tie_word_embeddings": True}
KINDS |= {"gguf_q8_0": _LLAMA, "gguf_f16": _LLAMA, "gguf_q4_0_moe": _QWEN3_MOE}


def save_tiny(kind, folder, dtype=torch.float32, **changes):
    """Save a random model that suits a kind, with no two norms or biases alike."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**KINDS[kind] | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    return folder


def quantize(folder, kind, to):
    """Write a quantized copy of a saved model, and return the path that a recipe would name."""
    if kind.startswith("gguf"):
        return quantize_to_gguf(folder, kind, to)
    shutil.copytree(folder, to, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    {"bnb": _write_bitsandbytes, "fp8": _write_fp8, "mxfp4": _write_mxfp4, "ct": _write_compressed}[kind.split("_")[0]](
        folder, kind, to
    )
    return to


def dequantized_by_library(path, kind):
    """Return a plain fp32 model with the values of a quantized one."""
    if kind.startswith("gguf"):
        return read_gguf(path)
    if kind in _BITSANDBYTES:
        return _plain(path, _bitsandbytes_values(path))
    if kind in _COMPRESSED:
        return _plain(path, _compressed_values(path, kind))
    if kind.startswith("fp8_moe"):
        return _plain(path, _fp8_values(path))
    asking = transformers.Mxfp4Config if kind == "mxfp4" else transformers.FineGrainedFP8Config
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, quantization_config=asking(dequantize=True))
    return _plain(path, model.state_dict())


def rounded_by_bitsandbytes(matrix, kind="nf4", double_quant=True):
    from bitsandbytes import functional

    if kind == "int8":
        return functional.int8_vectorwise_dequant(*functional.int8_vectorwise_quant(matrix.half())[:2])
    return _four_bit_values(*functional.quantize_4bit(matrix, None, None, 64, double_quant, kind))


def tensors_in(folder):
    return {key: value for file in sorted(folder.glob("*.safetensors")) for key, value in load_file(file).items()}


def rewrite(folder, tensors, **changes):
    """Replace a checkpoint's tensors, and change keys of its config."""
    save_file({key: value.contiguous() for key, value in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def _plain(folder, weights):
    document = json.loads((folder / "config.json").read_text())
    config = AutoConfig.for_model(**{key: value for key, value in document.items() if key != "quantization_config"})
    model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def _is_projection(key):
    return key.endswith(("_proj.weight", "experts.gate_up_proj", "experts.down_proj"))


def _write_bitsandbytes(folder, kind, to):
    config = transformers.BitsAndBytesConfig(**_BITSANDBYTES[kind])
    AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu").save_pretrained(to)


def _four_bit_values(codes, state):
    """On AVX-512, the library is wrong for a row that starts inside a block. So it is asked for a flat list."""
    from bitsandbytes import functional

    flat = copy.copy(state)
    flat.shape, flat.dtype = torch.Size([state.shape.numel()]), torch.float32
    return functional.dequantize_4bit(codes, flat).view(state.shape)


def _bitsandbytes_values(folder):
    from bitsandbytes import functional

    model = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    weights = {}
    for name, weight in model.named_parameters():
        if state := getattr(weight, "quant_state", None):
            weight = _four_bit_values(weight.data, state)
            weight = weight.T if model.config.model_type == "gpt2" else weight
        elif weight.dtype is torch.int8:
            weight = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        weights[name] = weight.detach().contiguous()
    return weights


def _write_fp8(folder, kind, to):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(**_FP8[kind])
    tensors = AutoModelForCausalLM.from_pretrained(folder).state_dict() if "fused" in kind else tensors_in(folder)
    projections = {key: value for key, value in tensors.items() if _is_projection(key)}
    tensors |= Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(projections)
    for key in projections if kind == "fp8_tensor" else ():
        tensors[f"{key}_scale_inv"] = tensors[f"{key}_scale_inv"].squeeze()
        tensors[key.replace(".weight", ".activation_scale")] = torch.tensor(0.5)
    rewrite(to, tensors, quantization_config=config.to_dict())


def _fp8_values(folder):
    """With `dequantize=True`, `from_pretrained` passes over the scales of fused experts. Its operation takes them."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    values = Fp8Dequantize(None).convert(tensors_in(folder))
    return {key: own[0] if isinstance(own, list) else own for key, own in values.items() if "_scale_inv" not in key}


def _write_mxfp4(folder, kind, to):
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    tensors = tensors_in(folder)
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        scales, codes = to_mx(tensors.pop(key).mT.contiguous(), torch.float4_e2m1fn_x2, 32)
        tensors[f"{key}_blocks"] = codes.view(torch.uint8).unflatten(-1, (-1, 16))
        tensors[f"{key}_scales"] = scales.view(torch.uint8).view(tensors[f"{key}_blocks"].shape[:-1])
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    rewrite(to, tensors, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": spared})


def _linear_layers(shapes, kind, dtype):
    """The library works on modules, so each expert must be a layer of its own, as llm-compressor makes it."""
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    tree = nn.Module()
    for key, (rows, columns) in shapes.items():
        *path, name = key.removesuffix(".weight").split(".")
        parent = tree
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = getattr(parent, step)
        parent.add_module(name, nn.Linear(columns, rows, bias=False, dtype=dtype))
    groups = {f"group_{number}": group for number, group in enumerate(_COMPRESSED[kind])}
    apply_quantization_config(tree, QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*mlp.gate$"]))
    return tree


def _matrices(tensors):
    return {
        key: value
        for key, value in tensors.items()
        if key.endswith(".weight") and value.ndim == 2 and "embed" not in key
    }


@torch.no_grad()
def _write_compressed(folder, kind, to):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, maybe_pad_tensor_for_block_quant

    tensors = tensors_in(folder)
    matrices = {key: tensors.pop(key) for key in _matrices(tensors)}
    tree = _linear_layers(
        {key: value.shape for key, value in matrices.items()}, kind, next(iter(matrices.values())).dtype
    )
    tree.load_state_dict(matrices, strict=False)
    for layer in tree.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            weight, grid = layer.weight, (*layer.weight_scale.shape, 1)[:2]
            if block := scheme.weights.block_structure:
                weight = maybe_pad_tensor_for_block_quant(weight, block)
            cells = weight.unflatten(1, (grid[1], -1)).unflatten(0, (grid[0], -1))
            scales, zeros = calculate_qparams(cells.amin((1, 3)), cells.amax((1, 3)), scheme.weights)
            layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
            if not scheme.weights.symmetric:
                layer.weight_zero_point.copy_(zeros.view_as(layer.weight_zero_point))
            if hasattr(layer, "input_scale"):
                layer.input_scale.fill_(0.1)
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    rewrite(to, tensors | tree.state_dict())
    compressor.update_config(to)


def _compressed_values(folder, kind):
    """Stock transformers takes one config group for all dense layers, so the library itself is asked."""
    from compressed_tensors import ModelCompressor

    tensors = {key: value.float() if key.endswith("_scale") else value for key, value in tensors_in(folder).items()}
    shapes = {key: value.shape for key, value in _matrices(tensors).items()}
    shapes |= {key.removesuffix("_shape"): value.tolist() for key, value in tensors.items() if key.endswith("_shape")}
    tree = _linear_layers(shapes, kind, torch.float32)
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    tree.load_state_dict({key: tensors.pop(key) for key in tree.state_dict()})
    compressor.decompress_model(tree)
    return tensors | {key: tree.get_parameter(key).detach() for key in shapes}
