import functools
import json
import struct
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from recipe_components.export.gguf.writing import write_gguf
from recipe_components.formats.gguf_blocks import Blocks
from recipe_components.formats.gguf_file import GGUFFile
from recipe_components.storage.packed import Packed
from recipe_components.storage.tensor_files import whole
from recipe_components.verification.llama_cpp import tokenize
from recipe_engine import OptionError
from tests.components.export.test_gguf import MODELS, TINY, TOKENS
from tests.gguf_files import gguf_contents
from tests.helpers import assert_identical, chat, require_program
from tests.quantized import KINDS, dequantized_by_library, quantize, save_tiny
from tests.small_tokenizers import TEXTS, UNSEEN, small_tokenizer

TEXT = "<|im_start|>" + "<|im_end|>".join((*TEXTS, UNSEEN, "a<think>b <|end|> c"))


@functools.cache
def original(name):
    """The export's own tests show that llama.cpp computes from each of these files what the model does."""
    tokenizer, own = MODELS[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(name.split()[0], **json.loads(json.dumps(TINY | own)))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for parameter in (own for own in model.parameters() if own.ndim == 1):
        parameter += 0.2 * torch.randn_like(parameter)
    return model, small_tokenizer(tokenizer)


def exported(name="llama", keys=(), tensors=(), quantization="f32"):
    """Write a family's file, with some metadata and tensors replaced, or removed by None."""
    metadata, own = gguf_contents(*original(name))
    contents = (metadata | dict(keys), own | dict(tensors))
    contents = ({key: value for key, value in own.items() if value is not None} for own in contents)
    write_gguf(path := Path("model.gguf").absolute(), *contents, quantization)
    return path


def model_of(file):
    config = AutoConfig.for_model(**json.loads(json.dumps(file.config)))
    kind = getattr(transformers, file.config["architectures"][0])
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = kind.from_pretrained(None, config=config, state_dict=values_of(file), **options)
    assert not any(report.values())
    return model


def values_of(file):
    return {key: tensor.read().float() for key, tensor in file.tensors.items()}


@torch.no_grad()
def assert_same_logits(model, expected):
    tokens = torch.tensor([TOKENS]) % model.config.vocab_size
    torch.testing.assert_close(model(tokens).logits, expected(tokens).logits, rtol=0, atol=2e-4)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.startswith("gguf")])
def test_a_file_of_llama_quantize_has_the_values_that_transformers_reads(tmp_path, kind):
    path = quantize(save_tiny(kind, tmp_path / "plain"), kind, tmp_path / "quantized")
    file, stock = GGUFFile(path), dequantized_by_library(path, kind)
    assert_identical((model := model_of(file)).state_dict(), stock.state_dict())
    assert_same_logits(model, stock)
    for key, tensor in file.tensors.items():
        assert isinstance(tensor.file, Packed) == (
            kind != "gguf_f16" and len(tensor.shape) == 2 and ".gate." not in key
        )


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q5_1", "Q8_0", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4"])
def test_blocks_of_any_bytes_unpack_as_in_the_gguf_package(name):
    kind = gguf.GGMLQuantizationType[name]
    rows = np.random.default_rng(0).integers(256, size=gguf.quant_shape_to_byte_shape((6, 512), kind), dtype=np.uint8)
    with np.errstate(all="ignore"):
        values = Blocks(name)(torch.tensor(rows), shape=(6, 512), dtype=torch.float32)
        torch.testing.assert_close(values, torch.tensor(gguf.dequantize(rows, kind)), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", MODELS)
def test_each_family_comes_back_from_its_file_with_the_same_logits_and_tokens(name):
    file, (model, expected) = GGUFFile(exported(name)), original(name)
    assert_same_logits(model_of(file), model)
    tokenizer = file.tokenizer()
    assert tokenizer.get_vocab() == expected.get_vocab()
    assert tokenizer.encode(TEXTS[0]) == expected.encode(TEXTS[0])
    assert tokenizer.decode(tokenizer.encode(UNSEEN), skip_special_tokens=True) == UNSEEN
    prompts = (own.apply_chat_template(chat("Hi", "Ho"), tokenize=False) for own in (tokenizer, expected))
    assert len(set(prompts)) == 1
    assert (tokenizer.eos_token, file.config["eos_token_id"]) == ("</s>", 2)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *(
            ("llama", {"tokenizer.ggml.pre": own})
            for own in ("gpt-2", "smollm", "llama-bpe", "qwen2", "tekken", "gpt-4o")
        ),
        ("gemma", {}),
        ("phi3", {"general.name": "Phi-3-mini"}),
        ("mixtral", {"tokenizer.ggml.add_space_prefix": None}),
    ],
)
def test_the_tokens_are_llama_cpps_even_after_saving(name, keys):
    require_program("llama-tokenize")
    tokenizer = GGUFFile(path := exported(name, keys)).tokenizer()
    tokenizer.save_pretrained("saved")
    assert tokenizer.encode(TEXT, add_special_tokens=False) == tokenize(path, TEXT)
    assert AutoTokenizer.from_pretrained("saved").encode(TEXT) == tokenizer.encode(TEXT)


def test_what_a_file_leaves_out_of_its_tokenizer_is_as_in_llama_cpp():
    silent = {"tokenizer.ggml.add_bos_token": None, "tokenizer.chat_template.tool_use": "{{ tools }}"}
    for name, start in {"llama 3": [1], "mixtral": [1], "qwen2": []}.items():
        assert (tokenizer := GGUFFile(exported(name, silent)).tokenizer()).encode("") == start
    assert tokenizer.chat_template.keys() == {"default", "tool_use"}


def test_llama_3s_rope_is_recognized_and_any_other_divisors_are_followed():
    assert GGUFFile(exported("llama 3")).config["rope_parameters"] == original("llama 3")[0].config.rope_parameters
    divisors = torch.linspace(3, 1, 8)
    model = model_of(GGUFFile(exported("llama 3", tensors={"rope_freqs.weight": divisors})))
    torch.testing.assert_close(model.model.rotary_emb.inv_freq, 500 ** -(torch.arange(8) / 8) / divisors)
    assert model.model.rotary_emb.attention_scaling == 1


def test_sliding_windows_follow_the_file_or_else_llama_cpps_defaults():
    pattern = "gemma3.attention.sliding_window_pattern"
    config = GGUFFile(exported("gemma3_text", {pattern: None, "gemma3.block_count": 7})).config
    assert [kind == "full_attention" for kind in config["layer_types"]] == [False] * 5 + [True, False]
    assert GGUFFile(exported("phi3", {"phi3.attention.sliding_window": 8})).config["sliding_window"] == 8
    with pytest.raises(OptionError, match="is a list and not a period"):
        GGUFFile(exported("gemma3_text", {pattern: [True] * 4}))


def test_a_fused_qkv_of_phi_is_taken_apart():
    expected, own, changes = (
        values_of(GGUFFile(exported("phi", quantization="q8_0"))),
        gguf_contents(*original("phi"))[1],
        {},
    )
    for role in ("weight", "bias"):
        names = [f"blk.1.attn_{part}.{role}" for part in "qkv"]
        changes |= dict.fromkeys(names) | {f"blk.1.attn_qkv.{role}": torch.cat([whole(own[name]) for name in names])}
    assert_identical(values_of(GGUFFile(exported("phi", tensors=changes, quantization="q8_0"))), expected)


def test_a_split_model_is_read_from_any_of_its_files():
    require_program("llama-gguf-split")
    path = exported("qwen3", quantization="q8_0")
    subprocess.run(["llama-gguf-split", "--split-max-tensors", "10", path, "part"], check=True, capture_output=True)
    first, second, third = parts = sorted(Path().glob("part-*"))
    for file in (GGUFFile(first), GGUFFile(second)):
        assert (file.paths, file.config, file.tokenizer().eos_token) == (parts, GGUFFile(path).config, "</s>")
        assert_identical(values_of(file), values_of(GGUFFile(path)))
    third.rename("other.gguf")
    with pytest.raises(OptionError, match=f"{third} cannot be read"):
        GGUFFile(first)
    with pytest.raises(OptionError, match="does not lead to the others"):
        GGUFFile("other.gguf")


@pytest.mark.parametrize(
    ("keys", "tensors", "reason"),
    [
        ({"general.type": "adapter"}, {}, "a LoRA adapter"),
        ({"general.architecture": "clip"}, {}, "an mmproj file"),
        ({"general.architecture": "mamba"}, {}, "architecture mamba"),
        ({"llama.block_count": None}, {}, "no usable llama.block_count"),
        ({"llama.block_count": 1}, {}, "the tensor blk.1"),
        ({"llama.attention.head_count_kv": [2, 4]}, {}, "differs from block to block"),
        ({"llama.attention.causal": False}, {}, "not causal"),
        ({"llama.rope.dimension_count": 8}, {}, "only a part of each head"),
        ({"llama.rope.scaling.type": "ntk", "llama.rope.scaling.factor": 2.0}, {}, "scaled by ntk"),
        ({"llama.rope.scaling.attn_factor": 2.0}, {}, "attn_factor"),
        ({}, {"rope_freqs.weight": torch.ones(3)}, "RoPE factors do not fit"),
        ({}, {"blk.0.attn_q_norm.weight": torch.ones(32)}, "blk.0.attn_q_norm.weight, for which"),
        ({"tokenizer.ggml.pre": "falcon"}, {}, "splits a text as falcon.*tokenizer.pretrained_model_name_or_path"),
        ({"tokenizer.ggml.model": "t5"}, {}, "of the kind t5"),
        ({"tokenizer.ggml.model": "llama"}, {}, "no scores"),
        ({"llama.block_count": 2**31}, {}, "no usable llama.block_count"),
        ({"llama.block_count": 2.5}, {}, "no usable llama.block_count"),
        ({"llama.attention.key_length": 0}, {}, "no usable llama.attention.key_length"),
        ({"llama.attention.head_count_kv": 0}, {}, "no usable llama.attention.head_count_kv"),
        ({"llama.attention.head_count_kv": [[2]]}, {}, "no usable llama.attention.head_count_kv"),
        ({"llama.rope.freq_base": float("nan")}, {}, "no usable llama.rope.freq_base"),
        ({"llama.rope.scaling.factor": -2.0}, {}, "no usable llama.rope.scaling.factor"),
        ({"split.count": "2"}, {}, "a split.count of the wrong type"),
        ({"tokenizer.ggml.tokens": [1, 2]}, {}, "a tokenizer.ggml.tokens of the wrong type"),
        ({"tokenizer.ggml.merges": 3}, {}, "a tokenizer.ggml.merges of the wrong type"),
        ({"tokenizer.ggml.bos_token_id": 1.0}, {}, "a tokenizer.ggml.bos_token_id of the wrong type"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused_with_its_reason(keys, tensors, reason):
    path = exported("llama", keys, tensors)
    with pytest.raises(OptionError, match=reason):
        GGUFFile(path).tokenizer()


@pytest.mark.parametrize("token", [":s>", "<a b>", "$A", ""])
def test_a_bos_token_that_transformers_would_misread_is_refused(token):
    metadata, _ = gguf_contents(*original("llama 3"))
    tokens = list(metadata["tokenizer.ggml.tokens"])
    tokens[metadata["tokenizer.ggml.bos_token_id"]] = token
    path = exported("llama 3", {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.add_bos_token": True})
    with pytest.raises(OptionError, match="around every text"):
        GGUFFile(path).tokenizer()


def test_a_damaged_file_is_refused():
    data = (path := exported()).read_bytes()
    damages = {
        "cut short": [data[:-100], data[:3000], data[:24] + b"\xff" * 8 + data[32:]],
        "not a little-endian GGUF file": [b"", b"<html>" + data],
        "is damaged": [data.replace(b"general.architecture\x08", b"general.architecture\x63")],
    }
    for reason, versions in damages.items():
        for version in versions:
            path.write_bytes(version)
            with pytest.raises(OptionError, match=reason):
                GGUFFile(path)


@pytest.mark.parametrize(
    "value", [struct.pack("<IQ", 8, 2**29), struct.pack("<IIQ", 9, 0, 2**26)], ids=["text", "list"]
)
def test_a_damaged_length_in_a_large_file_does_not_have_its_weights_read(value):
    with Path("a.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"a" + value)
        file.truncate(2**30)
    with pytest.raises(OptionError, match="is damaged"):
        GGUFFile("a.gguf")
