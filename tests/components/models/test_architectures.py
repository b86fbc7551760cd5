"""A dozen of the model types that `benchmarks/architectures.py` goes through, and what wrappers need besides."""

import json

import pytest
import torch
from architectures import Verdict, judge
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tiny_models import save_tiny
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, T5Config

from recipe_components.checkpoint import export_checkpoint
from recipe_engine import RecipeError
from tests.helpers import assert_identical, stock_loss

DOZEN = {
    "gpt_oss": "transposed experts with biases",
    "llama4": "experts that get every token, in a wrapper",
    "jetmoe": "experts in attention too",
    "qwen3_5_moe": "linear attention and shared experts, in a wrapper",
    "nemotron_h": "Mamba, and experts with no gate",
    "falcon_mamba": "a mixer that multiplies by its layers' weights itself",
    "lfm2_moe": "convolutions",
    "gemma4": "two kinds of RoPE, and a table of embeddings for each block",
    "deepseek_v4": "grouped linear layers",
    "laguna": "names that peft's loader would spoil",
    "zamba2": "blocks that share their weights",
    "phi4_multimodal": "towers inside the language model",
    "xlm": "rows whose length it would guess from the padding token",
}


@pytest.mark.parametrize("model_type", DOZEN)
def test_the_default_lora_is_right_under_swap_in_stock_peft_and_in_a_merge(model_type, tmp_path):
    assert judge(model_type, tmp_path) == Verdict("right")


@pytest.mark.parametrize("peft", [None, {"target_modules": ["language_model"], "exclude_modules": ["vision_tower"]}])
def test_a_wrappers_tower_is_never_read_and_its_result_has_it_unchanged(
    train, recipe, saved_model, examples, cli, peft
):
    base = saved_model("mistral3")
    frozen = {"transforms__freeze": {"_target_": "recipe_components.models.Freeze", "patterns": ["vision_tower"]}}
    ours = train("mistral3", peft=peft, validation_dataset__path=recipe.with_name("rows.jsonl"), **frozen)
    assert all("language_model" in name or "lm_head" in name for name, _ in ours.run.model.named_parameters())
    assert cli("verify", ours.folder, ours.folder / "model").status == 0
    assert cli("export", ours.folder, "--to", "whole", *["--merge"] * bool(peft)).status == 0
    before, after = load_file(base / "model.safetensors"), load_file("whole/model.safetensors")
    assert before.keys() == after.keys()
    assert_identical(*({key: own[key] for key in before if "language_model" not in key} for own in (after, before)))
    loss = stock_loss(AutoModelForImageTextToText.from_pretrained("whole"), examples).item()
    assert loss == pytest.approx(ours.validation[-1]["val_loss"], rel=1e-5)
    replies = {cli("generate", own, "--prompt", "Hi", "--max-new-tokens", 4).out for own in (ours.folder, "whole")}
    assert len(replies) == 1 and "" not in replies


def test_a_wrappers_adapter_names_its_base_and_the_class_to_load_it_on(train, saved_model, examples, recipe):
    settings = {"validation_dataset__path": recipe.with_name("rows.jsonl"), "tokenizer__add_tokens": ["unused"]}
    ours = train("mistral3", peft={"target_modules": ["q_proj"]}, **settings)
    config = json.loads((ours.folder / "model/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(saved_model("mistral3"))
    assert "AutoModelForImageTextToText.from_pretrained" in (ours.folder / "model/README.md").read_text()
    stock = AutoModelForImageTextToText.from_pretrained(saved_model("mistral3"))
    stock.resize_token_embeddings(260, mean_resizing=False)
    stock = PeftModel.from_pretrained(stock, ours.folder / "model")
    assert not any("lora" in name for name, _ in stock.get_base_model().model.vision_tower.named_parameters())
    assert stock_loss(stock, examples).item() == pytest.approx(ours.validation[-1]["val_loss"], rel=1e-5)
    train("mistral3", peft={"target_modules": ["q_proj"], "adapter_path": ours.folder / "model"}, **settings)


def test_full_names_in_the_language_models_own_class_name_its_layers_in_the_wrapper(train):
    peft = {"target_modules": ["model.layers.1.self_attn.q_proj"], "modules_to_save": ["model.norm"]}
    trained = {
        name.partition(".lora_")[0] for name in train("mistral3", peft=peft, step_scheduler__max_steps=1).weights
    }
    inner = ("layers.1.self_attn.q_proj", "norm.modules_to_save.default.weight")
    assert trained == {f"model.language_model.{name}" for name in inner}
    frozen = {"_target_": "recipe_components.models.Freeze", "patterns": ["model.embed_tokens"]}
    ours = train("mistral3", transforms__freeze=frozen, step_scheduler__max_steps=1)
    assert not ours.run.model.get_input_embeddings().weight.requires_grad


def test_a_merge_has_experts_that_the_files_hold_transposed_and_heads_that_no_class_loads_as_the_base_had(
    train, tmp_path
):
    save_tiny("qwen3_vl_moe", base := tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    tensors |= {key: own.mT.contiguous() for key, own in tensors.items() if key.endswith("experts.down_proj")}
    save_file(tensors | {"mtp.fc.weight": torch.ones(2, 2)}, base / "model.safetensors")
    ours = train(model__pretrained_model_name_or_path=base, peft=True, step_scheduler__max_steps=1)
    export_checkpoint(ours.folder, "merged", merge=True)
    merged = load_file("merged/model.safetensors")
    assert merged.pop("mtp.fc.weight").all()
    assert {key: own.shape for key, own in merged.items()} == {key: own.shape for key, own in tensors.items()}
    stock = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), ours.folder / "model")
    found = AutoModelForImageTextToText.from_pretrained("merged")
    torch.testing.assert_close(found.state_dict(), stock.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    "change",
    [
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
        {"rope_theta": 50.0},
    ],
    ids=str,
)
def test_rope_settings_are_merged_with_the_models_own(train, recipe, saved_model, examples, change):
    config = AutoConfig.from_pretrained(base := saved_model("cohere")).to_dict()
    own = config.pop("rope_parameters") | change.get("rope_parameters", {})
    assert own["rope_theta"] == 5e5  # Not that of a config which says nothing.
    own |= {"rope_type": "yarn", "factor": 4.0} if "rope_scaling" in change else {}
    own |= change if "rope_theta" in change else {}
    stock = AutoModelForCausalLM.from_pretrained(base, config=AutoConfig.for_model(**config, rope_parameters=own))
    rows = recipe.with_name("rows.jsonl")
    ours = train("cohere", model__config=change, validation_dataset__path=rows, step_scheduler__max_steps=1)
    assert_identical([ours.run.model.model.rotary_emb.inv_freq.cpu()], [stock.model.rotary_emb.inv_freq])
    assert ours.validation[0]["val_loss"] == pytest.approx(stock_loss(stock, examples).item(), rel=1e-5)
    assert AutoConfig.from_pretrained(ours.folder / "model").rope_parameters.items() >= own.items()


def test_rope_settings_for_one_kind_of_layer_are_verified_in_a_merge(train, cli, tmp_path):
    save_tiny("gemma3_text", tmp_path / "base")
    model = {"pretrained_model_name_or_path": "./base", "config": {"rope_scaling": {"type": "linear", "factor": 4.0}}}
    ours = train(model=model, peft=True, step_scheduler__max_steps=1)
    assert (result := cli("export", ours.folder, "--to", "merged", "--merge")).status == 0, result.out
    assert AutoConfig.from_pretrained("merged").rope_parameters["full_attention"]["factor"] == 4


def test_rope_settings_that_lack_something_are_refused(train):
    with pytest.raises(RecipeError, match=r"model\.config has RoPE settings that transformers refuses.*factor"):
        train(model__config__rope_scaling={"rope_type": "linear"})


def test_an_encoder_decoder_is_refused_with_the_remedy(train, tmp_path):
    T5Config().save_pretrained(tmp_path / "t5")
    with pytest.raises(RecipeError, match=r"model \(t5\) is an encoder-decoder.*Name a decoder-only model"):
        train(model__pretrained_model_name_or_path=tmp_path / "t5")


def test_a_model_whose_tokens_see_later_ones_is_refused_and_the_remedy_works(train):
    config = {"model_type": "bert", "vocab_size": 259, "hidden_size": 16, "num_attention_heads": 2}
    model = {"pretrained_model_name_or_path": None, "config": config | {"num_hidden_layers": 1, "intermediate_size": 8}}
    with pytest.raises(RecipeError, match=r"see the later ones.*Set model\.config\.is_decoder: true"):
        train(model=model)
    assert train(model=model, model__config__is_decoder=True).summary["status"] == "finished"
