"""A GGUF file up to its config, tensors and tokenizer; a safetensors file, against its library; and token shards."""

import io
import json
import struct
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors.torch
import torch
import transformers.models.auto.modeling_auto  # noqa: F401 (or the first input would run out of time importing it)

from recipe_components.data.token_shards import open_shard
from recipe_components.formats.gguf_config import _TYPES
from recipe_components.formats.gguf_file import GGUFFile
from recipe_components.storage.safetensors_files import _DTYPES, index_safetensors
from recipe_components.storage.tensor_files import bytes_of
from recipe_engine import RecipeError

WORDS = [
    *(struct.pack("<f", value) for value in (0.5, -1, float("nan"), float("inf"))),
    *(struct.pack("<I", kind) for kind in range(13)),
    *(f'"{name}"'.encode() for name in _DTYPES),
    *(b"null", b"true", b"-1", b"1.0", b"[]", b"{}", b'"__metadata__"', b"99999999999999999999", b"'>u8'", b"True"),
]

_SIZES = {"embedding_length": 4, "attention.head_count": 2, "block_count": 1, "context_length": 16}
_SIZES |= {"feed_forward_length": 4, "expert_count": 2, "expert_used_count": 1, "attention.key_length": 2}
_EPSILONS = {"attention.layer_norm_epsilon": 1e-5, "attention.layer_norm_rms_epsilon": 1e-5}
_ROPE = {"rope.freq_base": 100.0, "rope.dimension_count": 2, "rope.scaling.original_context_length": 8}
_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0, "rope.scaling.attn_factor": 2.0}
_TOKENS = {"tokens": ["<unk>", "<s>", "a", "b", "ab"], "token_type": [2, 3, 1, 1, 1], "eos_token_id": 1}
_TOKENIZERS = [
    _TOKENS | {"model": "gpt2", "pre": "llama3", "merges": ["a b"], "eos_token_ids": [1], "add_bos_token": True},
    _TOKENS | {"model": "llama", "scores": [0.0, 0.0, -1.0, -2.0, -3.0], "add_space_prefix": True},
]
_TENSORS = {
    "llama": {"blk.0.attn_q.weight": (2, 2), "rope_freqs.weight": (1,)},
    "qwen2moe": {"blk.0.ffn_up_exps.weight": (2, 1, 1), "blk.0.ffn_up_shexp.weight": (1, 1)},
    "qwen3moe": {"blk.0.ffn_up_exps.weight": (2, 1, 1)},
    "phi2": {"blk.0.attn_qkv.weight": (12, 1)},
    "phi3": {"rope_factors_long.weight": (1,), "rope_factors_short.weight": (1,)},
    "gemma3": {"blk.0.attn_norm.weight": (2,)},
}


def seeds() -> list[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        models = [_gguf(Path(folder, "a"), name, _TOKENIZERS[number % 2]) for number, name in enumerate(_TYPES)]
    np.save(array := io.BytesIO(), np.arange(4, dtype=np.uint16).reshape(2, 2))
    stored = safetensors.torch.save({"a": torch.ones(2, 1), "b": torch.arange(2, dtype=torch.int8)}, {"c": "d"})
    header_size = int.from_bytes(stored[:8], "little")
    files = {
        1: stored,
        2: stored[8 : 8 + header_size],
        3: array.getvalue(),
        4: struct.pack("<256i2H", 20240520, 1, 2, *[0] * 255),
        5: struct.pack("<9sQBQQ2i2q", b"MMIDIDX", 1, 8, 2, 0, 2, 3, 0, 4),
    }
    return [b"\0" + model for model in models] + [bytes([kind]) + file for kind, file in files.items()]


def _gguf(path: Path, architecture: str, tokenizer: dict[str, Any]) -> bytes:
    writer = gguf.GGUFWriter(path, architecture)
    own = _SIZES | _EPSILONS | _ROPE | (_YARN if architecture.startswith("qwen") else {})
    keys = {f"{architecture}.{key}": value for key, value in own.items()} | {"split.count": 1}
    keys |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()} | {"tokenizer.chat_template": "a"}
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_custom_alignment(4)
    writer.add_tensor("token_embd.weight", np.ones((1, 34), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    for name, shape in _TENSORS.get(architecture, {}).items():
        writer.add_tensor(name, np.ones(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.read_bytes()


def read(data: bytes, folder: Path) -> None:
    """The first byte chooses the format. For one of them, the rest is only the JSON of a safetensors header."""
    kind, data = int.from_bytes(data[:1]) % 6, data[1:]
    if kind == 2:
        data = len(data).to_bytes(8, "little") + data + bytes(range(10))
    path = folder / ("a.gguf", "a.safetensors", "a.safetensors", "a.npy", "a.bin", "b.idx")[kind]
    path.unlink(missing_ok=True)  # Writing over a file would wait for the disk.
    path.write_bytes(data)
    if kind == 0:
        file = GGUFFile(path)
        json.dumps(file.config, allow_nan=False)
        for tensor in file.tensors.values():
            tensor.read()
        file.tokenizer()
    elif kind < 3:
        _check_safetensors(path, data)
    else:
        if not (folder / "b.bin").exists():
            (folder / "b.bin").write_bytes(bytes(10))
        shard = open_shard(path if kind < 5 else folder / "b.bin")
        assert shard.count == 0 or len(shard.read(0, shard.count)) == shard.count


def _check_safetensors(path: Path, data: bytes) -> None:
    try:
        expected = dict(safetensors.deserialize(data))
    except safetensors.SafetensorError:
        expected = None
    try:
        found = {name: tensor.read() for name, tensor in index_safetensors(path).items()}
    except RecipeError:
        is_usual = expected is not None and all(own["dtype"] in _DTYPES and own["data"] for own in expected.values())
        assert not (is_usual and b'"data_offsets"' in data), "a valid file is refused"
        raise
    for name, own in (expected or {}).items():
        assert (list(found[name].shape), bytes_of(found[name])) == (own["shape"], own["data"]), "a tensor differs"
    assert sum(tensor.nbytes for tensor in found.values()) <= len(data), "tensors overlap"
