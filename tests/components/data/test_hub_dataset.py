import json
import sys
from pathlib import Path

import pytest

from recipe_components.data import HubDataset, PackedLoader
from recipe_engine import RecipeError
from recipe_engine.protocols import Span
from tests.helpers import assert_identical, chatml, write_jsonl

ROWS = [{"question": f"q{number}", "answer": "a" * (1 + number % 5)} for number in range(23)]
TEXTS = [chatml(*row.values()) for row in ROWS]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set").mkdir()
    for part, start in enumerate((0, 8, 16)):
        write_jsonl(tmp_path / f"set/train-{part}.jsonl", ROWS[start : start + 8])
    return str(tmp_path / "set")


@pytest.fixture
def stream(folder, tokenizer, shown):
    def loader(**options):
        dataset = HubDataset(folder, streaming=True, tokenizer=tokenizer)
        return PackedLoader(
            dataset, 0, True, collate_fn=lambda batch: list(map(shown, batch)), shuffle_buffer=5, **options
        )

    return loader


def take(loader, positions):
    return list(loader.read(Span(1, position, position + 1) for position in positions))


@pytest.mark.parametrize(
    ("options", "texts"),
    [
        ({}, TEXTS),
        ({"split": "train[2:5]"}, TEXTS[2:5]),
        ({"split": "train[5:8]"}, TEXTS[5:8]),
        ({"streaming": True, "max_rows": 9}, TEXTS[:9]),
        ({"streaming": True}, TEXTS),
    ],
)
def test_the_rows_arrive_in_file_order(cli, folder, shown, options, texts):
    node = {"_target_": "recipe_components.data.HubDataset", "name": folder, **options}
    lines = cli("data", "smoke/full", f"dataset={json.dumps(node)}", "--json").out.splitlines()
    assert [shown(json.loads(line)) for line in lines] == texts


@pytest.mark.parametrize("pack_length", [None, 60])
def test_each_pass_over_a_stream_has_every_row_once_in_an_order_of_its_own(stream, pack_length):
    seen = [text for item in take(stream(pack_length=pack_length), range(46)) for text in item]
    assert sorted(seen[:23]) == sorted(seen[23:46]) == sorted(TEXTS)
    assert len({tuple(seen[:23]), tuple(seen[23:46]), tuple(TEXTS)}) == 3


def test_ranks_that_read_their_own_positions_share_out_the_one_stream(stream):
    whole = take(stream(), range(30))
    assert [take(stream(), range(rank, 30, 3)) for rank in range(3)] == [whole[rank::3] for rank in range(3)]


@pytest.mark.parametrize("pack_length", [None, 60])
def test_a_stream_resumes_from_any_point_on_the_same_items(stream, pack_length):
    whole = take(stream(pack_length=pack_length), range(40))
    running, resumed = stream(pack_length=pack_length), stream(pack_length=pack_length)
    for stop in range(1, 30):
        take(running, [stop - 1])
        resumed.load_state_dict(running.state_dict())
        assert take(resumed, range(stop, stop + 10)) == whole[stop : stop + 10]


def test_a_streamed_run_resumes_bit_for_bit_and_needs_a_length(train, folder):
    settings = {
        "dataset": {"_target_": HubDataset, "name": folder, "streaming": True},
        "dataloader": {"shuffle": True, "shuffle_buffer": 5},
        "step_scheduler__max_steps": 8,
    }
    train(output_dir="run", step_scheduler__max_steps_this_run=3, **settings)
    assert_identical(train(output_dir="run", **settings).weights, train(**settings).weights)
    with pytest.raises(RecipeError, match="needs max_steps"):
        train(**settings | {"step_scheduler__max_steps": None})
    with pytest.raises(RecipeError, match="is a stream with no end"):
        train(validation_dataset=settings["dataset"])


def test_a_bad_row_deep_in_a_stream_is_refused_or_counted(folder, tokenizer, caplog):
    write_jsonl(Path(folder, "train-3.jsonl"), [*ROWS * 5, {"question": "q", "answer": ""}])
    with pytest.raises(RecipeError, match=r"\(part 4\):116: the answer is empty"):
        list(HubDataset(folder, streaming=True, tokenizer=tokenizer).one_pass())
    assert len(list(HubDataset(folder, streaming=True, tokenizer=tokenizer, on_bad_row="skip").one_pass())) == 138
    assert "1 of 139 rows skipped" in caplog.text


def test_a_missing_library_names_its_extra(folder, tokenizer, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(RecipeError, match=r"needs datasets.*\.\[hub\]"):
        HubDataset(folder, tokenizer=tokenizer)
