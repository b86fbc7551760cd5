"""`recipe-run generate` and `SampleText`, against what stock transformers and peft make of the same result."""

import functools
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import recipe_engine
from recipe_components.checkpoint import export_checkpoint
from recipe_components.generation.text_stream import ReplyFormat, TextStream
from recipe_components.lm import generation
from recipe_components.models import GPTModule
from recipe_components.storage.tensor_files import StoredTensor
from recipe_components.swap.window import Window
from tests.helpers import assert_identical, assert_same_run, chat, folder_contents

QUESTION = "What is 2 times 14?"
TOKENS = 20
LORA = {"peft": {"rank": 4, "alpha": 32}}
SAMPLES = {"callbacks__sample_text": {"prompts": [QUESTION, "Why?"], "max_new_tokens": 6}}


@pytest.fixture(scope="module")
def finished(recipe, tmp_path_factory):
    """The folder of a run that has trained for long enough to write letters."""

    @functools.cache
    def run(path, text):
        longer = {} if path else {"step_scheduler.max_steps": 10, "step_scheduler.local_batch_size": 4}
        settings = (
            longer | json.loads(text) | {"output_dir": tmp_path_factory.mktemp("run"), "callbacks.recorder": None}
        )
        return recipe_engine.run(path or recipe, settings).output_dir

    return lambda path=None, **more: run(path, json.dumps({key.replace("__", "."): item for key, item in more.items()}))


@pytest.fixture
def generate(cli):
    def run(folder, *words, prompt=QUESTION):
        result = cli("generate", folder, "--max-new-tokens", TOKENS, *["--prompt", prompt] * bool(prompt), *words)
        assert result.status == 0, result.err
        return result.out

    return run


def stock_model(folder, kind=AutoModelForCausalLM):
    if not (folder / "adapter_config.json").exists():
        return kind.from_pretrained(folder)
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    return PeftModel.from_pretrained(kind.from_pretrained(base), folder)


def stock_reply(model, tokenizer, messages=None, count=TOKENS, **options):
    inputs = tokenizer.apply_chat_template(messages or chat(QUESTION), add_generation_prompt=True, return_tensors="pt")
    torch.manual_seed(5)
    tokens = model.generate(**inputs, max_new_tokens=count, **{"do_sample": False} | options)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).lstrip()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"swap": True},
        LORA,
        LORA | {"swap__memory": "64GiB", "peft__use_dora": True, "peft__modules_to_save": ["norm"], "checkpoint": None},
    ],
    ids=["whole", "whole_swapped", "lora", "dora_within_a_budget"],
)
def test_the_result_and_the_base_reply_as_stock_libraries_do(finished, generate, saved_model, tokenizer, options):
    folder = finished(**options)
    trained, base = (stock_model(own) for own in (folder / "model", saved_model()))
    assert generate(folder) == stock_reply(trained, tokenizer) + "\n" != "\n"
    # Drawn, because the untrained model's likeliest token is white space for ever.
    ours, theirs = (stock_reply(model, tokenizer, do_sample=True, temperature=0.5) for model in (trained, base))
    assert ours != theirs != ""
    assert generate(folder, "--base", "--temperature", 0.5, "--seed", 5) == f"--- trained\n{ours}\n--- base\n{theirs}\n"


@pytest.mark.parametrize("options", [LORA | {"quantization": True, "swap": True}, {"qat__group_size": 16}])
def test_a_quantized_run_replies_as_its_export_does(finished, generate, tokenizer, options):
    folder = finished(**options)
    export_checkpoint(folder, "export", merge="peft" in options)
    assert generate(folder) == stock_reply(stock_model(Path("export")), tokenizer) + "\n"


def test_no_kernel_is_fetched_from_the_hub_to_export_or_prompt_a_model(finished, generate, monkeypatch):
    asked = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda model, **options: asked.append(model))
    export_checkpoint(folder := finished(qat__group_size=16), "export")
    assert generate(folder) and generate(Path("export")) and not asked


def test_a_checkpoint_of_a_swapped_run_replies_as_its_export_does(finished, generate, tokenizer):
    folder = finished(swap=True, step_scheduler__ckpt_every_steps=2)
    export_checkpoint(folder, "export", step=2)
    expected = stock_reply(stock_model(Path("export")), tokenizer) + "\n"
    assert generate(folder, "--step", 2) == generate(folder / "checkpoints/step_000002") == expected != generate(folder)


@pytest.mark.parametrize("options", [{"swap": True}, LORA | {"swap__prefetch": 0}], ids=["whole", "lora"])
def test_a_swapped_model_is_never_whole_nor_copied(finished, generate, monkeypatch, options):
    folder, read, acquire = finished(**options), StoredTensor.read, Window.acquire
    expected, shapes, slots = generate(folder), set(), set()
    monkeypatch.setattr(generation, "PIECE_ELEMENTS", 100 * 32)
    monkeypatch.setattr(StoredTensor, "read", lambda self: shapes.add(self.shape) or read(self))
    monkeypatch.setattr(StoredTensor, "write", None)
    monkeypatch.setattr(Window, "acquire", lambda self, *at: slots.add(len(self.slots)) or acquire(self, *at))
    assert generate(folder) == expected
    assert slots == {options.get("swap__prefetch", 2) + 1}
    assert (100, 32) in shapes and not shapes & {(259, 32), (48, 32)}


def test_a_budget_that_is_spent_leaves_one_block_in_memory(finished, generate, monkeypatch):
    folder, acquire, slots = Path(shutil.copytree(finished(swap=True), "run")), Window.acquire, []
    monkeypatch.setattr(Window, "acquire", lambda self, *at: slots.append(len(self.slots)) or acquire(self, *at))
    saved = (folder / "recipe.yaml").read_text()
    for memory, expected in (("64GiB", 4), ("1MiB", 1)):
        (folder / "recipe.yaml").write_text(saved.replace("swap.LayerSwap\n", f"swap.LayerSwap\n  memory: {memory}\n"))
        generate(folder)
        assert slots[-1] == expected


def test_a_moved_run_needs_neither_its_base_nor_its_template_file_and_stays_as_it_is(
    train, generate, saved_model, tokenizer
):
    base = Path(shutil.copytree(saved_model(), "base")).resolve()
    tokenizer.save_pretrained(base)
    # Replies end with a token at which neither the base model nor the tokenizer would stop.
    Path("own.jinja").write_text("{% for turn in messages %}{{ turn.content }}<|endoftext|>{% endfor %}")
    own = {"tokenizer": {"_target_": "recipe_components.models.Tokenizer", "chat_template": "own.jinja"}}
    longer = {"step_scheduler": {"max_steps": 30, "local_batch_size": 4}, "dataset__max_rows": 1, "checkpoint": None}
    folder = train(model__pretrained_model_name_or_path=base, **own, **longer).folder.rename("moved")
    shutil.rmtree(base)
    Path("own.jinja").unlink()
    before, question = folder_contents(folder), "What is 1 times 7?"
    model, saved = stock_model(folder / "model"), AutoTokenizer.from_pretrained(folder / "model")
    reply = stock_reply(model, saved, chat(question))
    assert reply != stock_reply(model, saved, chat(question), eos_token_id=2)
    assert generate(folder, prompt=question) == generate(folder / "model", prompt=question) == reply + "\n"
    assert folder_contents(folder) == before


def test_a_chat_from_a_pipe_keeps_the_system_message_and_the_history(finished, generate, tokenizer, monkeypatch):
    folder, asked, render = finished(**LORA), [], type(tokenizer).apply_chat_template
    model, system = stock_model(folder / "model"), [{"role": "system", "content": "Count."}]
    first = stock_reply(model, tokenizer, system + chat(QUESTION))
    second = stock_reply(model, tokenizer, system + chat(QUESTION, first, "And then?"))
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{QUESTION}\n\nAnd then?"))
    monkeypatch.setattr(
        type(tokenizer), "apply_chat_template", lambda *own, **more: asked.append(own[1]) or render(*own, **more)
    )
    assert generate(folder, "--system", "Count.", prompt=None) == f"{first}\n{second}\n"
    assert asked[-1] == system + chat(QUESTION, first, "And then?")


def test_a_temperature_draws_as_transformers_does_from_that_seed(finished, generate, tokenizer):
    model = stock_model(finished() / "model")
    expected = stock_reply(model, tokenizer, do_sample=True, temperature=1.5) + "\n"
    drawn = [generate(finished(), "--temperature", 1.5, "--seed", seed) for seed in (5, 6)]
    assert drawn[0] == expected != drawn[1]


def test_plain_text_is_continued_without_the_template(finished, generate, tokenizer):
    tokens = stock_model(finished() / "model").generate(**tokenizer("It", return_tensors="pt"), max_new_tokens=TOKENS)
    assert generate(finished(), "--plain", prompt="It") == tokenizer.decode(tokens[0, 2:], True) + "\n"


def test_our_own_gpt_continues_text_from_as_many_tokens_as_it_was_trained_on(finished, generate, tokenizer):
    folder, prompt = finished("smoke/pretrain", swap=True), "Please book a table for two at"
    model, tokens = GPTModule(259, 32, 2, 4), tokenizer.encode(prompt)
    model.load_state_dict(load_file(folder / "model/model.safetensors"))
    for _ in range(TOKENS):
        tokens.append(int(model(torch.tensor([tokens[-32:]]))[0, -1].argmax()))
    assert 2 not in tokens
    assert generate(folder, prompt=prompt) == tokenizer.decode(tokens[-TOKENS:], True) + "\n"


def test_learned_positions_end_a_reply_and_refuse_a_longer_prompt(train, cli, tokenizer):
    config = {"model_type": "gpt2", "vocab_size": 259, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 64}
    folder = train(model={"pretrained_model_name_or_path": None, "config": config}, dataset__max_length=64).folder
    expected = stock_reply(stock_model(folder / "model"), tokenizer, chat("a" * 40), count=5)
    assert cli("generate", folder, "--prompt", "a" * 40).out == expected + "\n"
    result = cli("generate", folder, "--prompt", "a" * 60)
    assert result.status == 2 and "79 tokens, and the model only 64 positions" in result.err


def test_an_image_reaches_the_model_in_training_and_after(train, seeing, generate):
    Image.effect_noise((20, 12), 90).convert("RGB").save("noise.png")
    prompts = {"prompts": [{"text": "What is it?", "image": "noise.png"}], "max_new_tokens": TOKENS}
    trained = train(**seeing("llava"), **LORA, swap=True, callbacks__sample_text=prompts)
    processor = transformers.AutoProcessor.from_pretrained(trained.folder / "model")
    model = stock_model(trained.folder / "model", transformers.AutoModelForImageTextToText)
    text = "<|im_start|>user\n<image>What is it?<|im_end|>\n<|im_start|>assistant\n"
    inputs = processor(text=text, images=[Image.open("noise.png")], return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=TOKENS)[0, inputs["input_ids"].shape[1] :]
    expected = processor.decode(tokens, skip_special_tokens=True).lstrip()
    assert generate(trained.folder, "--image", "noise.png", prompt="What is it?") == expected + "\n"
    assert (trained.samples[-1]["prompt"], trained.samples[-1]["text"]) == ("[noise.png] What is it?", expected)


def test_a_classifier_gives_its_label(finished, generate, cli):
    folder = finished("smoke/classify", step_scheduler__max_steps=3)
    (best,) = transformers.pipeline("text-classification", str(folder / "model"), device="cpu")(QUESTION)
    assert generate(folder) == f"{best['label']} ({best['score']:.0%})\n"
    assert "this is a classifier" in cli("generate", folder, "--base").err


def test_text_is_shown_as_it_comes_and_never_as_half_a_character(tokenizer):
    shown = []
    stream = TextStream(ReplyFormat(tokenizer, [2], False), tokenizer.encode("asked"), shown.append)
    tokens = tokenizer.encode(" a中b<|im_end|>")
    for count in range(1, len(tokens) + 1):
        stream.put(tokens[:count])
    assert shown == ["a", "中", "b"] and stream.end(tokens) == "a中b"


@pytest.mark.parametrize(
    ("words", "removed", "cause"),
    [
        ([], ["."], "is not a run's folder"),
        ([], ["model"], "has no result yet: model/ is written when a run finishes or stops. Try its newest checkpoint"),
        ([], ["model", "checkpoints"], "train it with: recipe-run run/recipe.yaml"),
        (["--step", "7"], [], "no checkpoint of step 7. It has 10"),
        (["--image", "absent.png"], [], "sees no images"),
        (["--plain", "--system", "Count."], [], "--system has no place in plain text"),
        (["--plain", "--prompt", ""], [], "the text is empty"),
        (["--prompt", "\udcff"], [], "not valid Unicode"),
        (["--max-new-tokens", "0"], [], "1 or more"),
        (["--temperature", "nan"], [], "--temperature must be 0"),
        (["--device", "gpu"], [], "--device must be"),
        (["--device", "cuda:99"], [], "this machine has only"),
    ],
)
def test_bad_input_ends_with_status_2_and_its_cause(finished, cli, hub, words, removed, cause):
    shutil.copytree(finished(), "run")
    for name in removed:
        shutil.rmtree(Path("run", name))
    result = cli("generate", "run", "--prompt", "Hi", *words)
    assert (result.status, result.out) == (2, "") and cause in result.err


@pytest.mark.parametrize("status", ["finished", "running"])
def test_a_result_that_the_run_has_left_behind_is_warned_of_and_needs_no_password(train, cli, status):
    folder = train(step_scheduler__max_steps=1).folder
    (folder / "summary.json").write_text((folder / "summary.json").read_text().replace('"finished"', f'"{status}"'))
    remote = "\ncheckpoint:\n  remote: file://me:${oc.env:NOT_SET}@/copy\n"
    (folder / "recipe.yaml").write_text((folder / "recipe.yaml").read_text().replace("\ncheckpoint:\n", remote))
    result = cli("generate", folder, "--prompt", "Why?", "--max-new-tokens", "1")
    assert result.status == 0 and ("--step 1" in result.err) == (status == "running")


def test_a_damaged_adapter_is_refused(finished, cli):
    weights = Path(shutil.copytree(finished(**LORA), "run"), "model/adapter_model.safetensors")
    for damage in (lambda: weights.write_text("cut"), weights.unlink):
        damage()
        result = cli("generate", "run", "--prompt", "Hi")
        assert result.status == 2 and "Restore it, or name a checkpoint with --step." in result.err


def test_samples_are_stock_replies_and_need_no_validation_set(train, saved_model, tokenizer, capsys):
    trained = train(**SAMPLES, step_scheduler__val_every_steps=2)
    assert [(line["step"], line["prompt"]) for line in trained.samples] == [
        (step, prompt) for step in (0, 2, 3) for prompt in (QUESTION, "Why?")
    ]
    before, after = (
        stock_reply(stock_model(own), tokenizer, count=6) for own in (saved_model(), trained.folder / "model")
    )
    assert trained.samples[0]["text"] == before != after == trained.samples[-2]["text"]
    assert f"step 3: {QUESTION} -> " in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        {"swap__prefetch": 1, "activation_checkpointing": True},
        {"swap__prefetch": 1, "peft": {"rank": 4, "dropout": 0.3}, "model__config__attention_dropout": 0.0},
    ],
    ids=["whole", "lora"],
)
def test_drawn_samples_change_nothing_in_a_run_even_across_a_resume(long_run, options):
    drawn = options | SAMPLES | {"callbacks__sample_text__temperature": 1}
    without, unbroken = long_run(**options), long_run(**drawn)
    assert_same_run(unbroken, without)
    with pytest.raises(ZeroDivisionError):
        long_run(**drawn, output_dir="broken", callbacks__raise__step=5)
    resumed = long_run(**drawn, output_dir="broken")
    assert_same_run(resumed, without)
    ours, theirs = ([(line["step"], line["text"]) for line in run.samples] for run in (resumed, unbroken))
    assert ours == theirs and len(ours) == 8


def test_a_long_sample_leaves_a_rotation_that_scales_with_the_length_as_it_was(train):
    rotation = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    scaled = {"model__config": {"rope_parameters": rotation, "max_position_embeddings": 16}}
    long = {"callbacks__sample_text": {"prompts": ["a" * 200], "max_new_tokens": 2}}
    assert_identical(train(**scaled, **long).weights, train(**scaled).weights)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["smoke/full", "--distributed.pp_size", "2"], "recipe-run generate RUN --step N"),
        (["smoke/full", "--distributed", "{tp_size: 2, sequence_parallel: true}"], "Remove sequence_parallel"),
        (["smoke/classify"], "a classifier writes no text"),
        (["smoke/diffusion_lora"], "Use callbacks.sample_images"),
        (["smoke/full", "--callbacks.sample_text.prompts", "[{text: a, image: a.png}]"], "the model sees none"),
    ],
)
def test_check_says_where_samples_cannot_be_made(cli, words, cause):
    result = cli("check", "--callbacks.sample_text.prompts", "[Hi]", *words)
    assert result.status == 2 and cause in result.err
