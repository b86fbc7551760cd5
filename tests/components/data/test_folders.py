"""Each file of a folder is read or named, by every data set that takes a folder."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from recipe_components.classification import LabelledDataset
from recipe_components.data import ChatDataset, ImageTextDataset
from recipe_components.models import ByteProcessor
from recipe_engine import RecipeError, load_recipe
from tests.components.data.test_excel import workbook
from tests.components.data.test_zstd import frame

WARNED = ["_b.jsonl", ".d.jsonl", "_old/e.jsonl", "f.xlsx", "g.docx", "h.csv.zst", "a.jsonl.zst", "linked", "broken"]
HARMLESS = ["README.md", "LICENSE", ".DS_Store", "._a.jsonl", ".git", ".cache", "_SUCCESS"]


def write(name, data=b""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data)


def line(text):
    return json.dumps({"text": text, "label": text}).encode()


@pytest.fixture
def folder():
    for name in ("data/a", "data/_b", "data/.d", "data/_old/e", "elsewhere/i"):
        write(f"{name}.jsonl", line(name[-1]))
    write("data/c.jsonl.zst", frame(line("c")))
    write("data/a.jsonl.zst", frame(line("a")))
    write("data/h.csv.zst", frame(b"text\nh\n"))
    write("data/f.xlsx", workbook(Data=[["text"], ["f"]]))
    for name in (
        "g.docx",
        "README.md",
        "LICENSE",
        ".DS_Store",
        "._a.jsonl",
        ".git/x.json",
        ".cache/y.lock",
        "_SUCCESS",
    ):
        write(f"data/{name}")
    Path("data/linked").symlink_to("../elsewhere")
    Path("data/broken").symlink_to("nowhere")
    return Path("data")


def texts(dataset, tokenizer):
    return "".join(tokenizer.decode(example["input_ids"], skip_special_tokens=True) for example in dataset)


def pretraining(path, tokenizer):
    options = {"_target_": "recipe_components.data.PretrainingDataset", "path": str(path), "sequence_length": 1}
    recipe = load_recipe("smoke/full", {"dataset": options})
    return recipe.specs["dataset"].build({"tokenizer": tokenizer, "recipe": recipe, "mesh": None}, {})


READERS = {
    "chat": lambda path, tokenizer: ChatDataset(path, tokenizer=tokenizer),
    "images": lambda path, _: ImageTextDataset((own := ByteProcessor()), tokenizer=own.tokenizer, path=path),
    "labelled": lambda path, tokenizer: LabelledDataset(tokenizer, path),
    "pretraining": pretraining,
}


@pytest.mark.parametrize("reader", READERS)
def test_what_is_not_read_is_named_also_when_the_tokens_are_cached(folder, tokenizer, reader):
    READERS[reader](folder, tokenizer)
    write("data/_later.jsonl", line("z"))
    dataset = READERS[reader](folder, tokenizer)
    warnings = "\n".join(dataset.warnings)
    assert [name for name in [*WARNED, "_later.jsonl"] if f"data/{name}," not in warnings] == []
    assert [name for name in HARMLESS if f"data/{name}" in warnings or f"data/{name}" not in dataset.summary] == []
    assert "c.jsonl.zst" not in warnings and "list them in `path`" in warnings


def test_listing_a_file_in_path_reads_it_and_ends_its_warning(folder, tokenizer):
    assert texts(ChatDataset(folder, tokenizer=tokenizer), tokenizer) == "ac"
    more = ["_b.jsonl", "_old", "f.xlsx", "linked"]
    dataset = ChatDataset([folder, *((folder / name).resolve() for name in more)], tokenizer=tokenizer)
    assert texts(dataset, tokenizer) == "acbefi"
    assert [name for name in more if name in "".join(dataset.warnings)] == []


@pytest.mark.parametrize("path", ["books", "books/*.xlsx"])
def test_a_folder_of_workbooks_is_read_without_excels_lock_files(tokenizer, path):
    for name in "ab":
        write(f"books/{name}.xlsx", workbook(Data=[["text"], [name]]))
    write("books/~$a.xlsx", b"Ann")
    dataset = ChatDataset(Path(path), tokenizer=tokenizer)
    assert texts(dataset, tokenizer) == "ab" and not dataset.warnings and "~$a.xlsx" in dataset.summary


def test_a_pattern_names_the_folders_and_broken_links_that_it_matches(tokenizer):
    write("data/a.jsonl", line("a"))
    write("data/b.jsonl/part-0.json", line("b"))
    Path("data/c.jsonl").symlink_to("nowhere")
    warnings = "".join(ChatDataset(Path("data/*.jsonl"), tokenizer=tokenizer).warnings)
    assert "data/b.jsonl" in warnings and "data/c.jsonl" in warnings


def test_the_refusal_of_a_folder_with_nothing_to_read_names_what_it_has(tokenizer):
    write("data/_a.jsonl", line("a"))
    with pytest.raises(RecipeError, match=r"no data file\. Not read: data/_a\.jsonl"):
        ChatDataset(Path("data"), tokenizer=tokenizer)


def test_images_are_not_warned_of_even_behind_a_link(tokenizer):
    names = ["a.png", "_b.JPG", "linked/c.png"]
    write("data/rows.jsonl", "\n".join(json.dumps({"image": name, "caption": "x"}) for name in names).encode())
    Path("store").mkdir()
    Path("data/linked").symlink_to("../store")
    for name in names:
        Image.new("RGB", (9, 7)).save(f"data/{name}")
    dataset = READERS["images"](Path("data"), tokenizer)
    assert len(dataset) == 3 and dataset.warnings == []


def test_what_lies_beside_token_shards_is_named(tokenizer):
    write("data/more.jsonl", line("a"))
    write("data/README.md")
    for name in ("a", "_b"):
        np.save(f"data/{name}.npy", np.arange(5, dtype=np.int32))
    dataset = pretraining("data", tokenizer)
    warnings = "".join(dataset.warnings)
    assert len(dataset) == 4 and "_b.npy" in warnings and "more.jsonl" in warnings and "README.md" in dataset.summary
