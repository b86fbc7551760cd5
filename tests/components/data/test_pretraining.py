"""Token shards and raw text, written here byte by byte."""

import json
import math
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import recipe_engine
from recipe_components.data import windows
from recipe_components.models import GPTModule
from recipe_engine import RecipeError
from tests.helpers import assert_identical, read_jsonl

TOKENS = np.random.RandomState(0).randint(0, 259, 203)


def write_array(stem, tokens):
    np.save(stem, tokens.astype(np.int32))


def write_with_header(stem, tokens):
    header = struct.pack("<256i", 20240520, 1, len(tokens), *[0] * 253)
    Path(f"{stem}.bin").write_bytes(header + tokens.astype("<u2").tobytes())


def write_pair(stem, tokens, code=8):
    stored = tokens.astype({4: "<i4", 8: "<u2"}[code])
    Path(f"{stem}.bin").write_bytes(stored.tobytes())
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 2, 3) + struct.pack("<2i", 2, len(tokens) - 2)
    Path(f"{stem}.idx").write_bytes(index + struct.pack("<5q", 0, 2 * stored.itemsize, 0, 1, 2))


WRITERS = [write_array, write_with_header, write_pair, lambda stem, tokens: write_pair(stem, tokens, 4)]


def write_shards(write, tokens=TOKENS):
    Path("shards").mkdir(exist_ok=True)
    for number, part in zip((1, 2, 10), np.split(tokens, [50, 53]), strict=True):
        write(f"shards/part-{number}", part)


def dataset(path="shards", **options):
    return {"_target_": "recipe_components.data.PretrainingDataset", "path": path, "sequence_length": 10, **options}


@pytest.fixture
def shown(cli, recipe):
    def show(*words, **options):
        result = cli("data", recipe, f"dataset={json.dumps(dataset(**options))}", "--json", *words)
        return [json.loads(line)["input_ids"] for line in result.out.splitlines()] if not result.status else result

    return show


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("path", ["shards", "shards/*"])
def test_every_token_is_taught_once_across_the_files(shown, write, path):
    write_shards(write)
    assert shown(path=path) == [TOKENS[start : start + 11].tolist() for start in range(0, 200, 10)]


def test_raw_text_runs_on_with_an_end_token_after_each_document(shown, tokenizer):
    Path("a.txt").write_text("To be, or not\n\nto be")
    Path("b.txt").write_text("that is the question")
    tokens = tokenizer.encode("To be, or not\n\nto be<|im_end|>that is the question<|im_end|>")
    assert shown(path="*.txt") == [tokens[start : start + 11] for start in range(0, 40, 10)]


@pytest.mark.parametrize("write", WRITERS)
def test_a_shard_that_is_cut_short_or_has_a_wrong_token_is_refused_by_name(shown, write):
    write_shards(write, np.where(np.arange(203) == 60, 259, TOKENS))
    refusal = shown()
    assert refusal.status == 2 and "part-10." in refusal.err and "token 8 is 259" in refusal.err
    for file in Path("shards").glob("part-2.*"):
        write_shards(write)
        file.write_bytes(file.read_bytes()[:-1])
        assert f"{file} is cut short" in shown().err


def test_files_that_are_no_shards_are_refused_with_the_reason(shown):
    Path("bare.bin").write_bytes(TOKENS.astype("<u2").tobytes())
    np.save("floats", TOKENS / 2)
    np.save("objects", TOKENS.astype(object))
    Path("pickled.npy").write_bytes(pickle.dumps(TOKENS))
    Path("a.txt").write_text("text")
    for path, reason in (
        ("bare.bin", "no bare.idx"),
        ("floats.npy", "float64 values"),
        ("objects.npy", "object values"),
        ("pickled.npy", "not a NumPy array"),
        (["floats.npy", "a.txt"], "only one kind"),
        ("a.txt", "the data has 5 tokens"),
    ):
        assert reason in shown(path=path).err


def test_a_wrong_token_that_the_start_does_not_sample_is_refused_when_it_is_read(train, monkeypatch):
    monkeypatch.setattr(windows, "_MOST_TOKENS_SAMPLED", 20)
    monkeypatch.setattr(windows, "_PIECE", 5)
    write_shards(write_array, np.where(np.arange(203) == 90, 300, TOKENS))
    with pytest.raises(RecipeError, match=r"part-10\.npy: token 38 is 300"):
        train(output_dir="run", dataset=dataset())
    assert len(read_jsonl("run/training.jsonl")) == 2


def test_a_token_budget_and_a_fixed_validation_set(train, saved_model):
    write_shards(write_with_header)
    ours = train(dataset=dataset(validation_tokens=25), step_scheduler={"max_steps": None, "max_tokens": 215})
    assert [line["num_label_tokens"] for line in ours.training] == [40, 40, 40, 40, 10, 40, 40]
    rows = torch.tensor(np.stack([TOKENS[start : start + 11] for start in (170, 180, 190)]))
    loss = AutoModelForCausalLM.from_pretrained(saved_model())(rows, labels=rows).loss.item()
    first = ours.validation[0]
    assert (first["val_loss"], first["val_perplexity"], first["num_label_tokens"]) == pytest.approx(
        (loss, math.exp(loss), 30)
    )
    with pytest.raises(RecipeError, match="max_tokens needs examples that all teach as many"):
        train(step_scheduler__max_tokens=100)


def test_a_sequence_may_be_as_long_as_the_models_positions(train):
    np.save("long", np.resize(TOKENS, 1030))
    trained = train("gpt2", dataset=dataset("long.npy", sequence_length=1024), step_scheduler__max_steps=1)
    assert trained.training[0]["num_label_tokens"] == 1024


def test_a_run_resumes_exactly_on_the_same_tokens_in_other_files_and_on_no_others(train):
    write_shards(write_pair)
    np.save("same", TOKENS)
    np.save("other", np.where(np.arange(203) == 100, 0, TOKENS))
    settings = {"dataloader": {"shuffle": True, "num_workers": 1}}
    train(output_dir="run", dataset=dataset(), step_scheduler__max_steps_this_run=1, **settings)
    with pytest.raises(RecipeError, match="examples are not those"):
        train(output_dir="run", dataset=dataset("other.npy"), **settings)
    resumed = train(output_dir="run", dataset=dataset("same.npy"), **settings)
    assert_identical(resumed.weights, train(dataset=dataset(), **settings).weights)


@pytest.mark.parametrize(
    ("architecture", "device"),
    [("llama", "cpu"), ("mixtral", "cpu"), pytest.param("llama", "cuda", marks=pytest.mark.gpu)],
)
def test_a_set_on_the_device_trains_as_one_in_its_files(train, architecture, device, monkeypatch):
    write_shards(write_with_header)
    settings = {"dataloader__shuffle": True, "device": device, "precision": "fp32", "optimizer__eps": 0.1}
    usual = train(architecture, dataset=dataset(validation_tokens=30), **settings)
    monkeypatch.setattr(windows.Windows, "__getitem__", None)
    ours = train(architecture, dataset=dataset(validation_tokens=30, on_device=True), **settings)
    torch.testing.assert_close(ours.gradients, usual.gradients)
    for key in ("val_loss", "num_label_tokens"):
        assert ours.validation[-1][key] == pytest.approx(usual.validation[-1][key])
    with pytest.raises(RecipeError, match=r"leaves no place for dataloader\.num_workers"):
        train(dataset=dataset(on_device=True), dataloader__num_workers=1)


def spelt_out_gpt(weights, tokens, heads):
    """One row, with rotations as complex numbers and attention as its formula."""

    def normed(states):
        return states / (states.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    hidden = weights["embedding.weight"][tokens]
    half = hidden.shape[1] // heads // 2
    turns = torch.exp(1j * torch.outer(torch.arange(len(tokens)), 10_000 ** (-torch.arange(half) / half)))
    for block in range(2):
        own = {name.split(".")[3]: weight.T for name, weight in weights.items() if name.startswith(f"blocks.{block}")}
        parts = (
            (normed(hidden) @ own[name]).view(len(tokens), heads, -1).transpose(0, 1)
            for name in ("query", "key", "value")
        )
        *pair, value = parts
        query, key = (torch.complex(*normed(part).split(half, -1)) * turns for part in pair)
        scores = (query @ key.mH).real / math.sqrt(2 * half) + torch.full((len(tokens),) * 2, -math.inf).triu(1)
        hidden = hidden + (scores.softmax(-1) @ value).transpose(0, 1).flatten(1) @ own["output"]
        hidden = hidden + (normed(hidden) @ own["up"]).clamp(min=0) ** 2 @ own["down"]
    return normed(hidden) @ weights["head.weight"].T


def test_our_gpt_is_drawn_and_trains_as_its_formulas_say_with_or_without_swap(train, caplog):
    write_shards(write_array)
    model = {
        "_target_": "recipe_components.models.GPT",
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    ours, swapped = (train(model=model, dataset=dataset(), swap=swap) for swap in (None, True))
    assert "padded" not in caplog.text
    for name, deviation in (
        ("embedding", 1),
        ("head", 1 / 8),
        ("blocks.1.mlp.up", 1 / 8),
        ("blocks.0.mlp.down", 1 / 32),
    ):
        assert float(ours.initial[f"{name}.weight"].std()) == pytest.approx(deviation, rel=0.03)
    weights = {name: weight.requires_grad_() for name, weight in ours.initial.items()}
    rows = torch.tensor(np.stack([TOKENS[start : start + 11] for start in range(0, 40, 10)]))
    logits = torch.cat([spelt_out_gpt(weights, row[:-1], 4) for row in rows])
    torch.nn.functional.cross_entropy(logits, rows[:, 1:].flatten()).backward()
    torch.testing.assert_close(ours.gradients[0], {name: weight.grad for name, weight in weights.items()})
    assert_identical(swapped.weights, ours.weights)
    loaded = GPTModule(259, 64, 2, 4)
    loaded.load_state_dict(load_file(ours.folder / "model/model.safetensors"))
    assert_identical(loaded.state_dict(), ours.weights)


def test_heads_that_do_not_fit_are_refused_by_check():
    with pytest.raises(RecipeError, match=r"multiple of 6.*\n.*multiple of distributed\.tp_size"):
        recipe_engine.load_recipe("pretrain_gpt", {"model.num_attention_heads": 3, "distributed.tp_size": 2})
