"""`rows` in place of `path`. The same rows in a file are what each is compared with."""

import json
import pickle
import shutil
from pathlib import Path
from types import MappingProxyType

import datasets
import numpy as np
import pandas as pd
import pytest
import yaml

from recipe_components.data import ChatDataset
from recipe_engine import RecipeError, load_recipe, run
from recipe_engine.assemble import Assembler
from recipe_engine.mesh import choose_mesh
from tests import vision
from tests.helpers import assert_identical, chat, read_jsonl, result_weights, write_jsonl

OURS = "recipe_components"
TRICKY = [
    "${x}",
    r"\${y}",
    "${oc.env:HOME}",
    "???",
    "null",
    "010",
    "true",
    "1.10",
    "# no comment",
    "a\u2028b",
    "\ud7ff",
]


def built(source, overrides=None):
    parts = Assembler(load_recipe(source, overrides), choose_mesh("cpu", "fp32"))
    parts.build_tokenizer()
    return parts.build_datasets()["dataset"]


def assert_same_examples(actual, expected):
    assert len(actual) == len(expected) > 0 and actual.fingerprint == expected.fingerprint
    assert all(list(actual[at]["input_ids"]) == list(expected[at]["input_ids"]) for at in range(len(expected)))


def from_file(rows, **options):
    return {"path": write_jsonl(Path("same.jsonl"), rows), **options}


def test_a_mapping_with_rows_trains_as_the_files_do_and_the_command_line_resumes_it(
    mapping, rows, train, cli, monkeypatch
):
    run(mapping, {"output_dir": "first", "step_scheduler.max_steps_this_run": 1, "validation_dataset.rows": rows[:2]})
    rows.clear()
    moved = Path(shutil.move("first", "moved")).resolve()
    monkeypatch.chdir(moved)
    resumed = cli(moved / "recipe.yaml", "step_scheduler.max_steps_this_run=null")
    assert resumed.status == 0 and ".rows" not in resumed.err
    assert_identical(result_weights(moved), result_weights(train().folder))
    assert "What is" not in (moved / "recipe.yaml").read_text() + (moved / "model/README.md").read_text()


def test_a_rerun_takes_the_same_rows_and_refuses_others(mapping, rows):
    first = run(mapping, {"output_dir": "run"})
    assert run(mapping, {"output_dir": "run", "dataset.rows": tuple(rows)}).summary == first.summary
    with pytest.raises(RecipeError, match="its examples are not those"):
        run(mapping, {"output_dir": "run", "dataset.rows": rows[1:]})


@pytest.mark.parametrize(
    "given",
    [
        list,
        lambda rows: tuple(map(MappingProxyType, rows)),
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(len(rows))[::-1]).with_format("pandas"),
    ],
)
def test_any_sequence_of_rows_gives_the_examples_of_a_file(given, mapping):
    rows = [{"messages": chat(text, text), "_target_": "os.abort", "password": "hunter2"} for text in TRICKY]
    rows[0]["messages"][1]["weight"] = 1
    assert_same_examples(built(mapping, {"dataset.rows": given(rows)}), built(mapping | {"dataset": from_file(rows)}))


def test_values_of_numpy_and_pandas_are_read_as_plain_ones(tokenizer):
    given = [{"question": np.str_("a"), "answer": np.int64(3), "system": pd.NA}, {"messages": np.array(chat("b", "c"))}]
    plain = [{"question": "a", "answer": 3}, {"messages": chat("b", "c")}]
    assert_same_examples(*(ChatDataset(tokenizer=tokenizer, **own) for own in ({"rows": given}, from_file(plain))))


def test_rows_in_yaml_keep_their_text_and_take_the_place_of_a_bases_path(recipe, mapping):
    typed = ["'${x}'", "???", "'null'", "010", "true", "1.10", "no", "None", "1e3"]
    lines = "".join(f"  - question: {text}\n    answer: {text}\n    _target_: x\n" for text in typed)
    Path("own.yaml").write_text(f"_base_: {recipe}\nvalidation_dataset: ${{dataset}}\ndataset:\n  rows:\n{lines}")
    rows = [dict.fromkeys(("question", "answer"), text.strip("'")) for text in typed]
    assert_same_examples(built("own.yaml"), built(mapping | {"dataset": from_file(rows)}))
    assert len(built("own.yaml", {"dataset.path": recipe.with_name("rows.jsonl")})) == 7


def test_a_list_far_past_a_recipes_limits_is_not_even_read_by_the_check(mapping):
    class Unread(list):
        def __getitem__(self, index):
            raise AssertionError

        __iter__ = None

    assert "dataset" in load_recipe(mapping, {"dataset.rows": Unread([{"text": "x" * 100}] * 100_000)}).specs


def test_the_other_data_sets_take_rows_too(mapping, rows):
    texts = [{"text": row["question"] * 3} for row in rows]
    pretraining = {"_target_": f"{OURS}.data.PretrainingDataset", "sequence_length": 16}
    assert_same_examples(
        *(built(mapping | {"dataset": pretraining | own}) for own in ({"rows": texts}, from_file(texts)))
    )

    labelled = [{"text": row["question"], "label": number % 2} for number, row in enumerate(rows)]
    sources = ({"dataset.rows": labelled}, {"dataset": from_file(labelled)})
    assert_same_examples(*(built("smoke/classify", own | {"validation_dataset": None}) for own in sources))

    member = {"_target_": ChatDataset}
    members = ({"a": member | own, "b": member | {"rows": rows[:2]}} for own in ({"rows": rows}, from_file(rows)))
    mixtures = ({"_target_": f"{OURS}.data.Mixture", "datasets": own} for own in members)
    assert_same_examples(*(built(mapping | {"dataset": own}) for own in mixtures))


def test_images_may_be_objects_bytes_or_paths_that_a_later_process_finds(recipe, seeing, monkeypatch):
    expected, file = built(recipe, seeing()), Path(seeing()["dataset"]["path"])
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    images = [[vision.noise(size, number) for size in sizes] for number, (*_, sizes) in enumerate(vision.ROWS)]
    held = [row | {"images": own} for row, own in zip(rows, images, strict=True)]
    as_bytes = [row | {"images": [(file.parent / name).read_bytes() for name in row["images"]]} for row in rows]
    stored = datasets.Dataset.from_list(as_bytes).cast_column("images", datasets.List(datasets.Image()))
    for given in (held, as_bytes, stored):
        assert_same_examples(built(recipe, seeing() | {"dataset.path": None, "dataset.rows": given}), expected)
    folder = Path("run").resolve()
    monkeypatch.chdir(file.parent)
    run(
        recipe,
        seeing() | {"dataset.path": None, "dataset.rows": rows, "output_dir": folder, "step_scheduler.max_steps": 1},
    )
    monkeypatch.chdir(folder)
    assert_same_examples(built("recipe.yaml"), expected)


def test_a_spawned_worker_can_be_sent_the_rows(mapping, rows):
    (given,) = load_recipe(mapping).given_rows
    assert read_jsonl(pickle.loads(pickle.dumps(given)).file) == rows


def test_a_bad_row_is_named_by_its_number_and_can_be_skipped(mapping, rows):
    rows[1], rows[3], rows[4] = "text", {"question": "a", "answer": object()}, {"question": "a", "answer": "\ud800"}
    with pytest.raises(RecipeError) as refusal:
        built(mapping)
    causes = ("2: a row must be an object", "4: the row holds a object", "5: the text has half a character")
    assert all(f"dataset.rows:{cause}" in str(refusal.value) for cause in causes)
    assert len(built(mapping, {"dataset.on_bad_row": "skip"})) == 4


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ({}, "dataset.path is missing.*or else dataset.rows"),
        ({"rows": []}, "dataset.rows is empty"),
        ({"rows": [{"text": "a"}], "path": "a.jsonl"}, "both rows and a path"),
        ({"rows": "train.csv"}, "name it in `path`"),
        ({"rows": {"text": ["a"]}}, "is one mapping"),
        ({"rows": iter([])}, r"list\(...\)"),
        ({"rows": pd.DataFrame({"text": ["a"]})}, "to_dict"),
        ({"rows": datasets.DatasetDict(train=datasets.Dataset.from_list([]))}, "splits train. Choose one"),
    ],
)
def test_what_is_no_list_of_rows_is_refused_with_the_remedy(dataset, message, mapping):
    with pytest.raises(RecipeError, match=message):
        load_recipe(mapping | {"dataset": dataset})


def test_a_users_own_option_named_rows_is_a_part_of_the_recipe_as_ever(mapping):
    Path("table.py").write_text("def table(rows: list[dict[str, int]]): ...")
    own = mapping | {
        "seed": 7,
        "model": {"config": "x"},
        "dataset": {"_target_": "table.py:table", "rows": [{"a": "${seed}"}]},
    }
    Path("own.yaml").write_text(yaml.safe_dump(own))
    assert [load_recipe(source).specs["dataset"].options["rows"] for source in (own, "own.yaml")] == [[{"a": 7}]] * 2
