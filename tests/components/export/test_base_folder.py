import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from recipe_components.checkpoint import export_checkpoint
from tests.helpers import assert_identical, edit_json
from tests.small_tokenizers import small_tokenizer


def tensors_in(folder):
    return {path.name: load_file(path) for path in Path(folder).glob("*.safetensors")}


def layout_of(folder):
    return {name: {key: value.shape for key, value in own.items()} for name, own in tensors_in(folder).items()}


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture
def base(saved_model, tmp_path):
    return shutil.copytree(saved_model(), tmp_path / "base")


@pytest.mark.parametrize("architecture", ["mixtral", "gpt2"])
@pytest.mark.parametrize("settings", [{}, {"swap": True}, {"peft": True}], ids=str)
def test_a_whole_result_has_the_files_and_the_tensor_names_of_its_base(train, saved_model, architecture, settings):
    base = saved_model(architecture, shard_size="100KB")
    trained = train(model__pretrained_model_name_or_path=base, step_scheduler__max_steps=1, **settings)
    export_checkpoint(trained.folder, "out", merge="peft" in settings)
    assert layout_of("out") == layout_of(base) and len(layout_of(base)) > 1
    assert (
        read("out/model.safetensors.index.json")["weight_map"]
        == read(base / "model.safetensors.index.json")["weight_map"]
    )
    if "peft" not in settings:
        assert_identical(tensors_in(trained.folder / "model"), tensors_in("out"))


@pytest.mark.parametrize("settings", [{"precision": "bf16"}, {"swap__storage_dtype": "fp8"}], ids=str)
def test_frozen_weights_leave_the_run_as_their_files_have_them(train, saved_model, settings):
    trained = train(transforms__freeze__patterns=["layers.[01]"], step_scheduler__max_steps=1, **settings)
    export_checkpoint(trained.folder, "out")
    assert_identical(tensors_in(trained.folder / "model"), tensors_in("out"))
    ours, theirs = (load_file(Path(folder, "model.safetensors")) for folder in ("out", saved_model()))
    assert {name for name in ours if torch.equal(ours[name], theirs[name])} == {
        name for name in ours if name.startswith(("model.layers.0", "model.layers.1"))
    }


def test_a_whole_result_has_the_other_files_of_its_base_and_none_of_its_old_weights(train, base):
    kept = {"LICENSE": "terms", "tokenizer.model": "pieces", "assets/logo.svg": "<svg/>"}
    left = {"pytorch_model.bin": "", "onnx/model.onnx": "", "onnx/config.json": "{}", ".env": "KEY=1", "a.gguf": ""}
    for name, text in (kept | left | {"README.md": "the base's card"}).items():
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text(text)
    save_file(load_file(base / "model.safetensors") | {"mtp.weight": torch.ones(2)}, base / "model.safetensors")
    small_tokenizer("gpt2").save_pretrained("tokenizer")
    other = train(model__pretrained_model_name_or_path=base).folder / "model"
    assert not (other / "tokenizer.model").exists(), "the run had another tokenizer"
    train().run.tokenizer.save_pretrained(base)
    result = train(model__pretrained_model_name_or_path=base, tokenizer=None).folder / "model"
    assert {name: (result / name).read_text() for name in kept} == kept
    assert not any((result / name).exists() for name in left)
    assert (result / "README.base.md").read_text() == "the base's card"
    assert load_file(result / "model.safetensors")["mtp.weight"].tolist() == [1, 1]


def test_the_config_and_the_tokenizer_are_also_spelt_as_older_readers_need_them(train, base):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 777.0}
    edit_json(base / "config.json", rope_parameters=..., rope_theta=555.0, transformers_version="4.40.0", mine=[1])
    plain = train(model__pretrained_model_name_or_path=base).folder / "model"
    assert read(plain / "config.json") == read(base / "config.json") | {"torch_dtype": "float32"}
    changed = train(model__pretrained_model_name_or_path=base, model__config__rope_parameters=rope)
    config = read(changed.folder / "model/config.json")
    assert config["rope_theta"] == 777 and config["rope_scaling"].items() >= {"type": "linear", "factor": 2}.items()
    assert AutoModelForCausalLM.from_pretrained(changed.folder / "model").config.rope_parameters.items() >= rope.items()
    settings = read(plain / "tokenizer_config.json")
    assert settings["chat_template"] == changed.run.tokenizer.chat_template
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in settings
    assert AutoTokenizer.from_pretrained(plain).get_vocab() == changed.run.tokenizer.get_vocab()


def test_a_model_with_no_base_is_written_in_the_usual_layout_and_in_shards(train, saved_model, monkeypatch):
    monkeypatch.setattr("recipe_components.export.weight_files.SHARD_BYTES", 400_000)
    model = {"pretrained_model_name_or_path": None, "config": str(saved_model("mixtral"))}
    trained = train(model=model, swap=True, step_scheduler__max_steps=1)
    ours, (theirs,) = layout_of(trained.folder / "model"), layout_of(saved_model("mixtral")).values()
    assert len(ours) > 1 and {key: shape for own in ours.values() for key, shape in own.items()} == theirs
    stock = AutoModelForCausalLM.from_pretrained(trained.folder / "model")
    assert_identical({name: stock.get_parameter(name).detach() for name in trained.weights}, trained.weights)
    assert read(trained.folder / "model/config.json")["rope_theta"] == 1e6
