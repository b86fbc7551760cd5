"""Headers of safetensors files and of token shards whose numbers are wrong."""

import json
import struct
from pathlib import Path

import pytest
import safetensors.torch
import torch

from recipe_components.data.token_shards import open_shard
from recipe_components.storage.safetensors_files import index_safetensors
from recipe_engine import RecipeError
from tests.helpers import assert_identical


def stored(header):
    Path("a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(16))
    return Path("a.safetensors")


def two_tensors(**second):
    entry = {"dtype": "F32", "shape": [2]}
    return json.dumps({"a": entry | {"data_offsets": [0, 8]}, "b": entry | {"data_offsets": [8, 16]} | second})


@pytest.mark.parametrize(
    "header",
    [
        two_tensors(data_offsets=[4, 16]),
        two_tensors(data_offsets=[4, 12]),
        two_tensors(data_offsets=[-8, 0]),
        two_tensors(data_offsets=[8.0, 16]),
        two_tensors(dtype="F16"),
        two_tensors(shape=[-1, -2]),
        two_tensors(shape=["2"]),
        two_tensors(shape=[0, 2**70], data_offsets=[8, 8]),
        pytest.param("[" * 10**5, id="deep"),
    ],
)
def test_a_header_that_the_safetensors_library_refuses_is_refused(header):
    assert index_safetensors(stored(two_tensors())).keys() == {"a", "b"}
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(stored(header).read_bytes())
    with pytest.raises(RecipeError, match=r"a\.safetensors is not a readable safetensors file\. Download"):
        index_safetensors(stored(header))


def test_empty_tensors_and_scalars_lie_among_the_others():
    tensors = {"a": torch.ones(2), "b": torch.ones(0, 3), "c": torch.tensor(2.0), "d": torch.ones(0)}
    safetensors.torch.save_file(tensors, "a.safetensors")
    assert_identical({name: own.read() for name, own in index_safetensors(Path("a.safetensors")).items()}, tensors)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("(2,", "is not a NumPy array"),
        ("{[]: 1}", "is not a NumPy array"),
        ("(-2,)", "negative number of tokens"),
        (f"({2**32}, {2**32})", "is cut short"),
    ],
)
def test_a_shard_with_a_damaged_shape_is_refused(shape, cause):
    header = f"{{'descr': '<u2', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    Path("a.npy").write_bytes(b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header)
    with pytest.raises(RecipeError, match=rf"a\.npy .*{cause}"):
        open_shard(Path("a.npy"))


def test_a_shard_whose_negative_count_fits_its_size_is_refused():
    Path("a.bin").write_bytes(struct.pack("<3i", 20240520, 1, -506))
    with pytest.raises(RecipeError, match="negative number of tokens"):
        open_shard(Path("a.bin"))
