"""Files compressed with zstd, by Arrow's own copy of it and by the zstd programs."""

import random
import shutil
import struct
import subprocess

import pyarrow
import pytest

from recipe_engine import RecipeError
from tests.components.data.test_files import LAYOUTS, ROWS, as_jsonl, expected


def frame(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


@pytest.mark.parametrize("suffix", [".zst", ".ZSTD", ""])
def test_every_layout_is_read_from_several_frames_whatever_its_name(read, shown, suffix):
    for name, layout in LAYOUTS.items():
        data = layout(ROWS).encode("utf-16")
        skippable = struct.pack("<II", 0x184D2A53, 2) + b"xy"
        dataset = read(skippable + frame(data[:31]) + frame(data[31:]), name + suffix)
        assert list(map(shown, dataset)) == expected(ROWS), name


@pytest.mark.parametrize("command", [["zstd", "--long=31"], ["pzstd", "-p", "1"]], ids=["long window", "pzstd"])
def test_what_the_zstd_programs_write_is_read(read, shown, command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    # From a pipe the size is unknown, so the frame asks for the whole window.
    data = subprocess.run([*command, "-c"], input=as_jsonl(ROWS).encode(), capture_output=True, check=True).stdout
    assert list(map(shown, read(data, "a.jsonl.zst"))) == expected(ROWS)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-5],
        lambda data: data[:4],
        lambda data: data + data[:-5],
        lambda data: data + b"\0" + data[1:],
        lambda data: data[:12] + random.Random(0).randbytes(len(data) - 12),
    ],
    ids=["cut", "only its mark", "second frame cut", "second frame's mark", "overwritten"],
)
def test_a_damaged_file_is_refused_even_when_bad_rows_are_skipped(read, damage):
    with pytest.raises(RecipeError, match=r"a\.jsonl\.zst:\d+: the file is damaged or cut short"):
        read(damage(frame(as_jsonl(ROWS * 20).encode())), "a.jsonl.zst", on_bad_row="skip")
