import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from recipe_components.data.encoding import RowEncoder
from recipe_components.models import ByteTokenizer
from recipe_engine import RecipeError
from tests.helpers import chatml, write_jsonl

ROWS = [{"question": f"q{number}", "answer": "a" * (1 + number % 7)} for number in range(50)]


@pytest.fixture
def encoded(monkeypatch):
    """The rows that this process has tokenized."""
    seen, encode = [], RowEncoder.encode
    monkeypatch.setattr(RowEncoder, "encode", lambda self, rows: seen.extend(rows) or encode(self, rows))
    return seen


def test_the_same_content_is_tokenized_once_even_under_another_name(read, encoded):
    first = read(ROWS, cache_dir=Path("cache"), max_length=24)
    again = read(ROWS, "moved.jsonl", cache_dir=Path("cache"), max_length=24)
    assert len(encoded) == 50 and list(again) == list(first)
    assert again.warnings == [warning.replace("rows.jsonl", "moved.jsonl") for warning in first.warnings] != []


def test_a_change_of_template_tokenizer_or_option_and_a_request_each_tokenize_again(read, encoded):
    larger = ByteTokenizer()
    larger.add_tokens(["aa"])
    changes = [
        {},
        {"tokenizer": ByteTokenizer("plain")},
        {"tokenizer": larger},
        {"train_on": "everything"},
        {"max_rows": 49},
    ]
    assert len({read(ROWS, cache_dir=Path("cache"), **change).fingerprint for change in changes}) == 5
    encoded.clear()
    read(ROWS, cache_dir=Path("cache"), rebuild_cache=True)
    assert len(encoded) == 50


def test_a_damaged_entry_is_made_again(read):
    whole = list(read(ROWS, cache_dir=Path("cache")))
    (tokens,) = Path("cache").glob("*/tokens.bin")
    tokens.write_bytes(b"\7" + tokens.read_bytes()[1:])
    assert list(read(ROWS, cache_dir=Path("cache"))) == whole


def test_a_refused_file_leaves_no_entry(read):
    with pytest.raises(RecipeError):
        read([*ROWS, {}], cache_dir=Path("cache"))
    assert not [path for path in Path("cache").iterdir() if path.is_dir()]


def test_workers_lose_double_and_reorder_nothing(read, shown, encoded, monkeypatch):
    monkeypatch.setattr("recipe_components.data.parallel.CHUNK_ROWS", 2)
    dataset = read([*ROWS[:40], {}, *ROWS[40:]], cache_dir=Path("cache"), num_workers=3, on_bad_row="skip")
    assert list(map(shown, dataset)) == [chatml(*row.values()) for row in ROWS]
    assert len(encoded) == 16 and "rows.jsonl:41" in dataset.warnings[0]


def test_of_two_processes_that_start_together_one_tokenizes_and_both_get_every_row():
    write_jsonl(Path("rows.jsonl"), ROWS * 100)
    Path("counted.py").write_text(
        "import os\nfrom recipe_components.data import ChatDataset\n"
        "class Counted(ChatDataset):\n"
        "    def prepare(self, source):\n"
        "        read = source._read\n"
        "        source._read = lambda *given: open(f'read_by_{os.getpid()}', 'w').close() or read(*given)\n"
        "        super().prepare(source)\n"
    )
    words = "data smoke/full dataset._target_=counted.Counted dataset.path=rows.jsonl dataset.cache_dir=cache"
    processes = [
        subprocess.Popen([sys.executable, "-m", "recipe_engine", *words.split()], stdout=subprocess.PIPE) for _ in "ab"
    ]
    assert all(b"5,000 examples" in process.communicate()[0] for process in processes)
    assert len(list(Path().glob("read_by_*"))) == 1


def test_a_data_set_travels_to_a_spawned_worker(read):
    dataset = read(ROWS, validation_fraction=0.1)
    assert list(pickle.loads(pickle.dumps(dataset))) == list(dataset)


def test_a_split_parts_the_examples_by_its_own_seed(read, shown):
    everything = list(map(shown, read(ROWS)))
    first, again, other = (read(ROWS, validation_fraction=0.2, split_seed=seed) for seed in (0, 0, 1))
    assert len(first.held_out) == 10 and sorted(map(shown, [*first, *first.held_out])) == sorted(everything)
    assert list(first.held_out) == list(again.held_out) != list(other.held_out)


def test_held_out_examples_are_validated_on_and_not_trained_on(train, recipe, examples):
    ours = train(dataset__validation_fraction=0.3, step_scheduler__max_steps=2)
    taught = sum(line["num_label_tokens"] for line in (*ours.training, ours.validation[0]))
    assert taught == sum(int((labels != -100).sum()) for _, labels in examples)
    both = train(dataset__validation_fraction=0.3, validation_dataset__path=recipe.with_name("rows.jsonl"))
    assert both.validation_held_out[0]["val_loss"] == ours.validation[0]["val_loss"]
