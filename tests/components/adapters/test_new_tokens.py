import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from tiny_models import save_tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from recipe_components.building import BuiltModel
from recipe_components.checkpoint import export_checkpoint
from recipe_components.models import ByteTokenizer
from recipe_engine import RecipeError
from tests.conftest import PAIRS
from tests.helpers import assert_identical, gradients_of, stock_loss, tokenize_by_hand, write_jsonl

WORDS = [" times ", "It is"]
ONE_STEP = {"step_scheduler": {"global_batch_size": 7, "max_steps": 1}}


@pytest.fixture
def adding(train, recipe):
    def run(architecture=None, **overrides):
        settings = {"tokenizer__add_tokens": WORDS, "validation_dataset__path": recipe.with_name("rows.jsonl")}
        return train(architecture, **settings | overrides)

    return run


def examples_for(folder):
    return [tokenize_by_hand(AutoTokenizer.from_pretrained(folder), *pair) for pair in PAIRS]


def test_new_rows_start_as_the_mean_of_the_tokens_of_their_text(adding, saved_model, tokenizer):
    ours, base = adding("qwen3", **ONE_STEP), AutoModelForCausalLM.from_pretrained(saved_model("qwen3")).state_dict()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        new = [base[name][tokenizer.encode(word, add_special_tokens=False)].mean(0) for word in WORDS]
        torch.testing.assert_close(ours.initial[name], torch.cat([base[name], torch.stack(new)]))


# Tied, untied, tied with a scaled embedding and a soft cap, and with a bias in the head.
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2", "phi"])
def test_lora_trains_just_the_new_rows_and_they_reach_stock_peft_and_the_merge(adding, saved_model, cli, architecture):
    ours = adding(architecture, peft={"rank": 2})
    result, tables = ours.folder / "model", {name: own for name, own in ours.weights.items() if "layers" not in name}
    assert [own.shape for own in tables.values()] == [(2, 32)] * (1 if architecture in ("llama", "gemma2") else 2)
    assert all((own != ours.initial[name]).any(1).all() for name, own in tables.items())

    stock, examples = AutoModelForCausalLM.from_pretrained(saved_model(architecture)), examples_for(result)
    assert 259 in examples[0][0] and 260 in examples[0][1]
    stock.resize_token_embeddings(261, mean_resizing=False)
    stock = PeftModel.from_pretrained(stock, result, is_trainable=True)
    (loss := stock_loss(stock, examples)).backward()
    assert loss.item() == pytest.approx(ours.validation[-1]["val_loss"], rel=1e-5)
    expected = {
        name.replace("token_adapter.trainable_tokens_delta", "lora_rows"): own
        for name, own in gradients_of(stock).items()
    }
    for settings in ({"swap": True}, {"objective__chunked_logits": False}):
        again = adding(architecture, peft__adapter_path=result, **ONE_STEP, **settings)
        torch.testing.assert_close(again.gradients[0], expected, rtol=1e-3, atol=1e-6)

    assert cli("export", ours.folder, "--to", "merged", "--merge").status == 0
    merged = AutoModelForCausalLM.from_pretrained("merged")
    assert merged.config.tie_word_embeddings == (len(tables) == 1)
    assert stock_loss(merged, examples_for("merged")).item() == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("peft", [None, True, {"modules_to_save": ["embed_tokens", "lm_head"]}], ids=str)
def test_swap_changes_nothing_and_the_result_is_verified_and_replies_as_the_run(adding, cli, monkeypatch, peft):
    resident, swapped = adding(peft=peft), adding(peft=peft, swap=True)
    assert_identical(swapped.weights, resident.weights)
    assert cli("verify", swapped.folder, swapped.folder / "model").status == 0
    shutil.copytree(swapped.folder / "model", "copy")
    sources = [[swapped.folder], [swapped.folder, "--step", 3], ["copy"]]
    replies = [cli("generate", *own, "--prompt", "2 times 3", "--max-new-tokens", 5).out for own in sources]
    monkeypatch.setattr("recipe_components.generation.choosing.free_bytes", lambda mesh: 0)
    assert {*replies} == {cli("generate", "copy", "--prompt", "2 times 3", "--max-new-tokens", 5).out} != {""}


def test_peft_alone_loads_the_result_and_the_card_says_how_to(adding):
    ours = adding(peft=True, **ONE_STEP)
    loss = stock_loss(AutoPeftModelForCausalLM.from_pretrained(result := ours.folder / "model"), examples_for(result))
    assert loss.item() == pytest.approx(ours.validation[-1]["val_loss"], rel=1e-5)
    assert "model.resize_token_embeddings(261, mean_resizing=False)" in (result / "README.md").read_text()


def test_with_the_adapter_off_the_rows_are_as_they_started(adding):
    ours = adding(peft=True)
    model, tokens = ours.run.model.cpu(), torch.tensor([259, 260])
    with BuiltModel.of(model).adapter(None):
        assert_identical([model.model.embed_tokens(tokens)], [ours.initial["model.embed_tokens.lora_rows.default"]])
    assert_identical([model.model.embed_tokens(tokens)], [ours.weights["model.embed_tokens.lora_rows.default"]])


def test_chatml_adds_its_tokens_to_a_base_model_and_the_merge_stops_at_its_end(train, saved_model, tmp_path):
    """The tokenizer has 257 tokens and the embedding 259 rows, so here the new ones take spare rows."""
    pieces = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    base = shutil.copytree(saved_model(), tmp_path / "base")
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>").save_pretrained(base)
    own = {"_target_": "recipe_components.models.Tokenizer", "chat_template": "chatml"}
    ours = train(model__pretrained_model_name_or_path=base, tokenizer=own, peft=True)
    export_checkpoint(ours.folder, "merged", merge=True)
    assert AutoTokenizer.from_pretrained("merged").encode("<|im_start|><|im_end|>") == [257, 258]
    assert 258 in json.loads((tmp_path / "merged/generation_config.json").read_text())["eos_token_id"]
    before, after = (AutoModelForCausalLM.from_pretrained(path).lm_head.weight for path in (base, "merged"))
    assert (before != after).any(1).nonzero().flatten().tolist() == [257, 258]


def test_a_token_that_the_embedding_lacks_is_refused_before_step_1_and_the_remedy_works(train, tmp_path):
    ByteTokenizer(add_tokens=["unused", "is 343"]).save_pretrained("larger")  # Only the last row has it.
    own = {"_target_": "recipe_components.models.Tokenizer", "pretrained_model_name_or_path": tmp_path / "larger"}
    with pytest.raises(RecipeError, match=r"'is 343'.*tokenizer\.add_tokens"):
        train(tokenizer=own, peft=True, output_dir="refused")
    assert not (tmp_path / "refused/training.jsonl").exists()
    ours = train(tokenizer=own | {"add_tokens": ["is 343"]}, peft=True)
    assert len(ours.weights["model.embed_tokens.lora_rows.default"]) == 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft__target_modules": ["q_proj", "lm_head"]}, "cannot train new tokens' rows beside"),
        ({"tokenizer__add_tokens": [" "]}, "add_tokens has ' ', which is blank"),
        ({"tokenizer__add_tokens": ["café"]}, "has 'café', which this tokenizer would decode as 'caf\ufffd'"),
        ({"tokenizer__add_tokens": ["é"]}, "has 'é', which this tokenizer would decode as"),
    ],
)
def test_tokens_that_cannot_be_trained_are_refused(adding, settings, cause):
    with pytest.raises(RecipeError, match=cause):
        adding(**settings)


def test_an_adapter_with_rows_needs_the_same_tokens(adding):
    start = adding(peft=True, **ONE_STEP).folder / "model"
    for tokens, cause in ((None, "has tokens that this model lacks"), ([*WORDS, "What"], "has rows for other tokens")):
        with pytest.raises(RecipeError, match=cause):
            adding(peft__adapter_path=start, tokenizer__add_tokens=tokens)


@pytest.mark.parametrize("tokens", [WORDS[::-1], ["What", "!!"], WORDS[1:]], ids=str)
def test_trained_rows_never_land_on_other_tokens(adding, tokens):
    first = adding(peft=True, **ONE_STEP)
    by_adapter = {"peft__adapter_path": first.folder / "model"}
    by_checkpoint = {"peft": True, "checkpoint": {"restore_from": str(first.folder), "restore": "weights"}}
    for start in (by_adapter, by_checkpoint):
        with pytest.raises(
            RecipeError, match=r"has rows for.* \[' times ', 'It is'\]|has tokens that this model lacks"
        ):
            adding(tokenizer__add_tokens=tokens, **start)
        assert adding(**start, **ONE_STEP).validation[0]["val_loss"] == first.validation[-1]["val_loss"]


def test_a_word_with_an_accent_is_a_token_once_it_begins_with_a_space():
    tokenizer = ByteTokenizer(add_tokens=[" café"])
    assert (ids := tokenizer.encode("un café"))[2:] == [259] and tokenizer.decode(ids) == "un café"


def test_an_adapter_that_grows_the_tables_of_each_block_too_is_verified(adding, cli, tmp_path):
    save_tiny("gemma4_text", tmp_path / "base")
    many = [*(f"<{number}>" for number in range(80)), *WORDS]
    ours = adding(model__pretrained_model_name_or_path="./base", tokenizer__add_tokens=many, peft=True, **ONE_STEP)
    assert ours.run.model.config.vocab_size_per_layer_input == 341
    assert (result := cli("verify", ours.folder, ours.folder / "model")).status == 0, result.out


def test_a_model_whose_head_is_shorter_than_its_embedding_takes_no_new_tokens(adding, tmp_path):
    save_tiny("mllama", tmp_path / "base")
    with pytest.raises(RecipeError, match="model cannot take new tokens: its embedding has"):
        adding(model__pretrained_model_name_or_path="./base", tokenizer__add_tokens=[f"<{n}>" for n in range(80)])


@pytest.mark.parametrize(
    ("gap", "settings", "is_warned"),
    [
        (0.01, {"peft": True}, True),
        (0.01, {"peft": True, "tokenizer__add_tokens": ["unused"], "swap": True}, True),
        (0.01, {"peft": True, "tokenizer__add_tokens": ["<|im_end|>"]}, False),
        (0.01, {"peft__modules_to_save": ["lm_head"]}, False),
        (0.01, {}, False),
        (0.2, {"peft": True}, False),
    ],
    ids=str,
)
def test_an_untrained_and_frozen_stop_token_gets_a_warning(train, saved_model, caplog, gap, settings, is_warned):
    model = AutoModelForCausalLM.from_pretrained(saved_model())
    model.lm_head.weight.data[2] = (1 + gap) * model.lm_head.weight.data[1]
    model.save_pretrained("base")
    train(model__pretrained_model_name_or_path="./base", **settings, **ONE_STEP)
    assert ('set tokenizer.add_tokens to ["<|im_end|>"]' in caplog.text) == is_warned


def test_a_swapped_head_replies_with_the_new_tokens_that_it_was_taught(train, cli, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": "Hi", "answer": "<a><b>"}])
    settings = {
        "dataset__path": rows,
        "optimizer__lr": 0.05,
        "step_scheduler": {"global_batch_size": 1, "max_steps": 15},
    }
    ours = train("qwen3", tokenizer__add_tokens=["<a>", "<b>"], peft=True, swap=True, **settings)
    assert cli("generate", ours.folder, "--prompt", "Hi", "--max-new-tokens", 2).out == "<a><b>\n"
