"""Long plain text, and examples that are longer than the model's context."""

import random
from pathlib import Path

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from recipe_components.data import tokenizing
from recipe_engine import ContextLength, RecipeError
from tests.helpers import chat, random_text, write_jsonl

CHANCE = random.Random(0)
TEXT = " ".join(random_text(CHANCE, ["the cat", " sat", "   "]) for _ in range(900))
GPT2 = {"model_type": "gpt2", "vocab_size": 259, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32}
LEARNED = {"model": {"pretrained_model_name_or_path": None, "config": GPT2}}


@pytest.fixture(scope="module", params=["bytes", "a space and a token before each text"])
def merging(request):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    is_bytes = request.param == "bytes"
    core.pre_tokenizer = (
        tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        if is_bytes
        else tokenizers.pre_tokenizers.Metaspace()
    )
    core.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(vocab_size=400, special_tokens=["<s>", "</s>"]))
    if not is_bytes:
        core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("limit", [{"max_length": 50}, {"model_context": ContextLength(50, False)}], ids=str)
def test_long_text_is_cut_into_examples_in_which_each_token_is_a_label_once(read, merging, monkeypatch, limit):
    monkeypatch.setattr(tokenizing, "_WINDOW", 700)
    monkeypatch.setattr(tokenizing, "_MARGIN", 100)
    dataset = read([{"text": TEXT}], tokenizer=merging, num_workers=1, **limit)
    whole = [*merging.encode(TEXT), 1]
    assert [label for example in dataset for label in example["labels"] if label != -100] == whole[1:]
    assert max(dataset.lengths) == 50 and f"1 long texts are cut into {len(dataset)} examples" in dataset.summary
    assert whole[0] != 0 or all(example["input_ids"][0] == 0 for example in dataset)
    assert not dataset.warnings


def test_long_text_is_truncated_where_the_recipe_asks_for_that(read):
    dataset = read([{"text": TEXT}], max_length=50, on_long_row="truncate")
    assert list(dataset.lengths) == [50] and "cut to max_length" in dataset.warnings[0]


def test_a_text_file_with_no_blank_line_trains_a_model_with_learned_positions(train):
    Path("book.txt").write_text("All on one line. " * 20)
    trained = train(**LEARNED, dataset__path="book.txt", step_scheduler={"max_steps": None, "num_epochs": 1})
    assert sum(line["num_label_tokens"] for line in trained.training) == len(("All on one line. " * 20).strip())


@pytest.mark.parametrize("slot", ["dataset", "validation_dataset"])
def test_a_conversation_beyond_learned_positions_is_refused_with_its_line_before_the_model_loads(train, slot):
    write_jsonl(Path("short.jsonl"), [{"messages": chat("q", "a")}])
    write_jsonl(Path("long.jsonl"), [{"messages": chat("q", "a")}, {"messages": chat("q", "a" * 12)}])
    with pytest.raises(RecipeError, match=r"long.jsonl:2: the row has 34 tokens, but the model has only 32 positions"):
        train(**LEARNED, **{"dataset__path": "short.jsonl", f"{slot}__path": "long.jsonl"})


def test_a_conversation_beyond_a_rotary_models_context_is_warned_of(cli):
    write_jsonl(Path("rows.jsonl"), [{"messages": chat("q", "a")}] * 9 + [{"messages": chat("q", "a" * 12)}])
    words = "data", "smoke/full", "dataset.path=rows.jsonl"
    warning = "1 of 10 rows longer than the context that the model was made for"
    assert warning in cli(*words, "model.config.max_position_embeddings=33").out
    assert warning not in cli(*words, "model.config.max_position_embeddings=34").out


def test_any_data_set_that_tells_its_lengths_is_held_to_the_context(train):
    tokens = {"_target_": "recipe_components.data.RandomTokens", "path": None, "vocab_size": 9, "sequence_length": 40}
    with pytest.raises(RecipeError, match=r"has 40 tokens, .* only 32 positions. Set dataset.sequence_length to 32"):
        train(**LEARNED, dataset=tokens)


@pytest.mark.parametrize("max_length", [None, 900])
def test_a_conversation_that_is_tokenized_in_windows_gets_the_same_examples(read, monkeypatch, max_length):
    rows = [{"messages": chat(*(TEXT[start : start + 90] for start in range(0, 3600, 90)))}]
    whole = list(read(rows, max_length=max_length))
    monkeypatch.setattr(tokenizing, "_WINDOW", 700)
    monkeypatch.setattr(tokenizing, "_MARGIN", 100)
    assert list(read(rows, max_length=max_length, rebuild_cache=True, num_workers=1)) == whole


@pytest.mark.parametrize(("is_strict", "longest"), [(True, 50), (False, 80)])
def test_a_max_length_beyond_the_context_holds_where_the_model_can_run_on_it(read, is_strict, longest):
    dataset = read([{"text": TEXT}], max_length=80, model_context=ContextLength(50, is_strict))
    assert max(dataset.lengths) == longest and len(dataset.warnings) == (not is_strict)
