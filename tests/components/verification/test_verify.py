import json
import re
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import recipe_engine
from recipe_components.checkpoint import export_checkpoint
from tests.helpers import ARCHITECTURES, ROOT, edit_json, folder_contents, require_program, stock_loss, write_jsonl


@pytest.fixture(scope="module")
def exports(recipe, tmp_path_factory):
    """A LoRA run, and beside it an export of each kind."""
    folder = tmp_path_factory.mktemp("exports")
    recipe_engine.run(recipe, {"output_dir": folder / "run", "peft": True, "step_scheduler.ckpt_every_steps": 1})
    for name in ("adapter", "merged", "gguf", "gguf_lora"):
        format, merge = "gguf" if "gguf" in name else "hf", name in ("merged", "gguf")
        export_checkpoint(folder / "run", folder / name, merge=merge, format=format)
    return folder


def verdicts(result):
    return {(line[:9].strip(), line[10:22].strip()) for line in result.out.splitlines()}


@pytest.mark.parametrize("name", ["adapter", "merged", "gguf", "run/model"])
@pytest.mark.parametrize("words", [[], ["--memory", "1KiB"]], ids=["whole", "swapped"])
def test_a_sound_export_passes_with_the_loss_that_stock_transformers_gives(exports, cli, examples, name, words):
    before = folder_contents(exports)
    result = cli("verify", exports / "run", exports / name, *words)
    assert result.status == 0 and "warning" not in result.out + result.err and folder_contents(exports) == before
    expected = stock_loss(AutoModelForCausalLM.from_pretrained(exports / "merged"), examples[:4] if words else examples)
    losses = re.search(r"behaviour +loss (\S+), and the run's (\S+);", result.out).groups()
    assert list(map(float, losses)) == pytest.approx([expected.item()] * 2, abs=1e-3)
    assert ("too large" in result.out) == bool(words and (name != "gguf" or shutil.which("llama-server")))


def edit_tensors(path, change):
    save_file(change(load_file(path)), path, {"format": "pt"})


def edit_gguf(key, value):
    def plant():
        field = gguf.GGUFReader(next(Path("out").glob("*.gguf")), "r+").fields[key]
        field.parts[field.data[0]][0] = value

    return plant


def replace_in(name, old, new):
    return lambda: Path("out", name).write_bytes(Path("out", name).read_bytes().replace(old, new))


def lose_template():
    Path("out/chat_template.jinja").unlink()
    edit_json("out/tokenizer_config.json", chat_template=...)


def name_another_base():
    base = shutil.copytree(json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"], "other")
    edit_tensors("other/model.safetensors", lambda own: own | {"model.norm.weight": own["model.norm.weight"] * 1.001})
    edit_json("out/adapter_config.json", base_model_name_or_path=str(Path(base).resolve()))


def swap_two_tokens():
    document = json.loads(Path("out/tokenizer.json").read_text())
    vocabulary = document["model"]["vocab"]
    vocabulary["t"], vocabulary["s"] = vocabulary["s"], vocabulary["t"]
    Path("out/tokenizer.json").write_text(json.dumps(document))


def cut_short(name):
    return lambda: Path("out", name).write_bytes(Path("out", name).read_bytes()[:-999])


def setting(name, **changes):
    return lambda: edit_json(f"out/{name}.json", **changes)


def tensors(name, change):
    return lambda: edit_tensors(f"out/{name}.safetensors", change)


FAULTS = {
    "RoPE base": ("merged", setting("config", rope_parameters={"rope_type": "default", "rope_theta": 1e5}), "config"),
    "RoPE base for older readers": ("merged", setting("config", rope_theta=1e5), "config"),
    "lost template": ("merged", lose_template, "template"),
    "adapter's lost template": ("adapter", lose_template, "template"),
    "other template": ("merged", replace_in("chat_template.jinja", b"assistant\n", b"model\n"), "template"),
    "stop token": ("merged", setting("generation_config", eos_token_id=0), "stop tokens"),
    "tokenizer": ("merged", swap_two_tokens, "tokens"),
    "weights": ("merged", tensors("model", lambda own: {key: value * 1.01 for key, value in own.items()}), "weights"),
    "lost tensor": ("merged", tensors("model", lambda own: dict(list(own.items())[:-1])), "loading"),
    "short file": ("merged", cut_short("model.safetensors"), "loading"),
    "names": ("adapter", tensors("adapter_model", lambda own: {f"x.{key}": own[key] for key in own}), "weights"),
    "targets": ("adapter", setting("adapter_config", target_modules=["q_proj"]), "adapter"),
    "no targets": ("adapter", setting("adapter_config", target_modules=["query"]), "loading"),
    "alpha": ("adapter", setting("adapter_config", lora_alpha=31), "adapter"),
    "base": ("adapter", name_another_base, "base"),
    "further stop token": ("merged", setting("generation_config", eos_token_id=[2, 70]), "stop tokens"),
    "architecture": ("merged", setting("config", architectures=["GemmaForCausalLM"]), "config"),
    "replicated layers": ("adapter", setting("adapter_config", layer_replication=[[1, 4], [0, 1]]), "adapter"),
    "moved base": ("adapter", setting("adapter_config", base_model_name_or_path="/no/such/base"), "loading"),
    "Modelfile's adapter": ("gguf_lora", replace_in("Modelfile", b"ADAPTER", b"# ADAPTER"), "Modelfile"),
    "GGUF control token": ("gguf", edit_gguf("tokenizer.ggml.token_type", 1), "tokens"),
    "GGUF RoPE base": ("gguf", edit_gguf("llama.rope.freq_base", 1e5), "config"),
    "GGUF template": ("gguf", replace_in("model.gguf", b"chat_template", b"lost_template"), "template"),
    "GGUF stop token": ("gguf", edit_gguf("tokenizer.ggml.eos_token_id", 0), "stop tokens"),
    "GGUF names": ("gguf_lora", replace_in("adapter.gguf", b"blk.", b"blx."), "weights"),
    "GGUF alpha": ("gguf_lora", edit_gguf("adapter.lora.alpha", 16), "adapter"),
    "short GGUF": ("gguf", cut_short("model.gguf"), "loading"),
    "Modelfile": ("gguf", replace_in("Modelfile", b"PARAMETER stop", b"# PARAMETER stop"), "Modelfile"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_under_its_own_name(exports, cli, fault):
    name, plant, subject = FAULTS[fault]
    shutil.copytree(exports / name, "out")
    plant()
    result = cli("verify", exports / "run", "out")
    assert result.status == 1 and ("FAILED", subject) in verdicts(result) and f"\n  {subject}: " in result.err


def test_the_packed_weights_of_quantization_aware_training_are_compared_too(train, cli):
    ours, other = (train(qat__group_size=16, optimizer__lr=rate).folder for rate in (1e-2, 2e-2))
    assert ("ok", "weights") in verdicts(cli("verify", ours, ours / "model"))
    assert ("FAILED", "weights") in verdicts(cli("verify", ours, other / "model"))


def test_replies_whose_tokens_are_parts_of_characters_pass_in_llama_cpp(train, cli):
    require_program("llama-server")
    data = write_jsonl(Path("rows.jsonl").resolve(), [{"question": "a", "answer": "Café 好的 ✅"}])
    result = cli("export", train(dataset__path=data).folder, "--to", "out", "--format", "gguf")
    assert result.status == 0 and "llama.cpp    loss" in result.out


def test_a_template_that_has_changed_since_the_run_does_not_reach_its_export(train, cli, tokenizer):
    (template := Path("template.jinja").resolve()).write_text(tokenizer.chat_template)
    run = train(tokenizer__chat_template=str(template)).folder
    tokenizer.save_pretrained(folder := Path("tokenizer").resolve())
    named = {"_target_": "recipe_components.models.Tokenizer", "pretrained_model_name_or_path": str(folder)}
    with_copy = train(tokenizer=named | {"chat_template": str(template)}).folder
    template.write_text(tokenizer.chat_template.replace("assistant", "model"))
    assert cli("export", with_copy, "--to", "out").status == cli("verify", with_copy, with_copy / "model").status == 0
    assert Path("out/chat_template.jinja").read_text() == tokenizer.chat_template
    assert "warning: The chat template has changed" in cli("export", run, "--to", "other").err


def test_a_template_that_differs_only_in_tools_which_the_data_did_not_need_is_a_warning(exports, cli):
    shutil.copytree(exports / "adapter", "out")
    for name in ("chat_template.jinja", "tokenizer_config.json"):
        replace_in(name, b"Tools that you can call", b"Tools")()
    result = cli("verify", exports / "run", "out")
    assert result.status == 0 and ("warning", "template") in verdicts(result)


def test_an_export_is_compared_with_its_own_step_unless_another_is_named(exports, cli):
    assert cli("export", exports / "run", "--to", "out", "--step", "1").status == 0
    assert cli("verify", exports / "run", "out").status == 0
    result = cli("verify", exports / "run", "out", "--step", "3")
    assert result.status == 1 and {("FAILED", "weights"), ("FAILED", "behaviour")} <= verdicts(result)


def test_rounding_that_undoes_the_training_is_a_warning_and_no_failure(train, saved_model, cli):
    base = saved_model(dtype=torch.bfloat16)
    for rate, verdict in ((2e-5, "warning"), (1e-2, "ok")):
        run = train(model__pretrained_model_name_or_path=base, optimizer__lr=rate).folder
        result = cli("export", run, "--to", verdict, "--dtype", "bf16")
        assert result.status == 0 and (("warning", "rounding") in verdicts(result)) == (verdict == "warning")
        assert ("of what was learned" in result.out and "see the warnings" in result.out) == (verdict == "warning")


def test_without_its_data_a_run_is_verified_on_a_fixed_text_and_says_so(train, cli):
    data = write_jsonl(Path("rows.jsonl").resolve(), [{"question": "a", "answer": "b"}])
    run = train(dataset__path=data).folder
    data.unlink()
    result = cli("export", run, "--to", "out")
    assert result.status == 0 and {("left out", "examples"), ("ok", "behaviour")} <= verdicts(result)


@pytest.mark.parametrize(
    "settings",
    [
        {"swap__storage_dtype": "fp8", "peft": True},
        {"quantization": True, "peft": True},
        {"qat__group_size": 16},
        {"precision": "bf16", "transforms__freeze__patterns": ["layers.0"]},
        {"architecture": "mixtral", "peft": True},
        {"architecture": "gpt2", "peft__modules_to_save": ["lm_head"]},
        {
            "model": {
                "pretrained_model_name_or_path": None,
                "config": {"model_type": "llama"} | ARCHITECTURES["llama"],
            },
            "quantization": True,
            "peft": True,
        },
        {"optimizer": {"_target_": "recipe_components.optim.Muon"}},
        {"optimizer": {"_target_": "recipe_components.optim.Automagic"}, "compile__backend": "eager"},
        "images",
    ],
    ids=lambda settings: str(settings)[:50],
)
def test_the_exports_of_other_kinds_of_run_pass(train, cli, seeing, settings):
    settings = seeing() | {"peft": True} if settings == "images" else settings
    run = train(**settings, step_scheduler__max_steps=1).folder
    for words in (["--to", "out"], ["--to", "swapped", "--memory", "1", *(["--merge"] if "peft" in settings else [])]):
        result = cli("export", run, *words)
        assert "optimizer" not in result.err
        assert result.status == 0 and ("ok", "behaviour") in verdicts(result) and "examples" not in result.out


@pytest.mark.parametrize("peft", ["true", "null"])
def test_a_classifier_is_verified_and_its_export_labels_as_the_run_does(cli, peft):
    assert cli(ROOT / "recipes/smoke/classify.yaml", "--output_dir", "run", "--peft", peft).status == 0
    result = cli("export", "run", "--to", "out")
    assert result.status == 0 and ("ok", "behaviour") in verdicts(result) and "left out" not in result.out
    ours, exported = (cli("generate", name, "--prompt", "It is fine.") for name in ("run", "out"))
    assert exported.status == 0 and exported.out == ours.out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run nowhere", "has no config.json, adapter_config.json or GGUF file"),
        ("run/model run/model", "is not a run's folder"),
        ("run run/model", "there is nothing to compare model/ with"),
        ("run run/model --memory much", "must be a size such as 8GiB"),
    ],
)
def test_what_cannot_be_verified_is_refused(train, cli, words, cause):
    train(output_dir="run", checkpoint=None, step_scheduler__max_steps=1)
    result = cli("verify", *words.split())
    assert result.status == 2 and cause in result.err
