import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from recipe_components.checkpoint import export_checkpoint
from tests.helpers import ROOT, chat, edit_json, write_jsonl

ASKING = ("--prompt", "What is 2 times 14?", "--max-new-tokens", "12")


@pytest.mark.parametrize("free_bytes", [2**40, 0], ids=["whole", "swapped"])
def test_an_export_replies_as_its_run_does_with_the_runs_wording_and_config(train, cli, monkeypatch, free_bytes):
    monkeypatch.setattr("recipe_components.generation.choosing.free_bytes", lambda mesh: free_bytes)
    data = write_jsonl(Path("rows.jsonl").resolve(), [{"q": f"{n} and {n}", "answer": f"xyz {n}"} for n in range(4)])
    dataset = {"path": data, "format": {"question": "Add up: {q}!"}}
    run = train(peft=True, dataset=dataset, model__config__rms_norm_eps=0.01).folder
    export_checkpoint(run, "adapter")
    export_checkpoint(run, "merged", merge=True)
    sampling = (*ASKING, "--temperature", "0.3", "--seed", "1")
    own, both = (cli("generate", run, *sampling, *more).out for more in ((), ["--base"]))
    shutil.rmtree(run)
    assert own.strip() and cli("generate", "merged", *sampling).out == own
    assert cli("generate", "adapter", *sampling, "--base").out == both
    edit_json("adapter/recipe_run.json", config_changes=...)
    assert cli("generate", "adapter", *sampling, "--base").out != both


def test_a_model_on_the_hub_or_in_a_folder_replies_as_in_stock_transformers(cli, saved_model, tokenizer, hub):
    tokenizer.save_pretrained(folder := shutil.copytree(saved_model("qwen3"), Path("model")))
    hub.publish("team/model", folder)
    inputs = tokenizer.apply_chat_template(chat(ASKING[1]), add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        tokens = AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=12)
    expected = tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    for name in ("model", "team/model"):
        result = cli("generate", name, *ASKING)
        assert result.status == 0 and result.out.strip() == expected.strip() != ""


def test_a_record_can_change_settings_but_cannot_name_code(train, cli):
    adapter = shutil.copytree(train(peft=True).folder / "model", "adapter")
    own = cli("generate", adapter, *ASKING).out
    named = {"attn_implementation": "no_such_kernel", "_attn_implementation": "no_such_kernel", "revision": "x"}
    Path("adapter/recipe_run.json").write_text(json.dumps({"config_changes": named}))
    assert cli("generate", adapter, *ASKING).out == own


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("merged --step 1", "--step is for a run"),
        ("merged --base", "does not hold its base"),
        ("gguf", "is for llama.cpp and Ollama"),
        ("merged/typo", "is not a run's folder or a model's"),
        ("team/typo", "names team/typo, which cannot be loaded"),
    ],
)
def test_what_cannot_be_prompted_is_refused(train, cli, hub, words, cause):
    run = train(step_scheduler__max_steps=1).folder
    export_checkpoint(run, "merged")
    export_checkpoint(run, "gguf", format="gguf")
    result = cli("generate", *words.split(), *ASKING)
    assert result.status == 2 and cause in result.err


@pytest.mark.parametrize(("merge", "name"), [(True, "model"), (False, "adapter_model")])
def test_a_model_with_weights_missing_is_refused(train, cli, merge, name):
    export_checkpoint(train(peft=True).folder, "out", merge=merge)
    tensors = load_file(path := f"out/{name}.safetensors")
    save_file({key: value for key, value in tensors.items() if "layers.1.mlp" not in key}, path)
    result = cli("generate", "out", *ASKING)
    assert result.status == 2 and "whose files lack" in result.err and not result.out


def test_a_classifier_whose_tokenizer_and_positions_have_no_limit_labels_a_text(cli, saved_model):
    model = ("--model.pretrained_model_name_or_path", saved_model(), "--model.config", "null")
    assert cli(ROOT / "recipes/smoke/classify.yaml", *model, "--output_dir", "run").status == 0
    result = cli("generate", "run", "--prompt", "hi")
    assert result.status == 0 and result.out.endswith("%)\n")
