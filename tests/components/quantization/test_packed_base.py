import functools
import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from recipe_engine import RecipeError
from tests.helpers import assert_identical, assert_same_gradients, edit_json, gradients_of, stock_loss
from tests.quantized import dequantized_by_library, quantize, save_tiny

ONE_STEP = {"step_scheduler": {"global_batch_size": 7, "max_steps": 1}}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def write(kind):
        folder = tmp_path_factory.mktemp(kind)
        return quantize(save_tiny(kind, folder / "plain"), kind, folder / "quantized")

    return write


def stock_with_adapter(path, kind):
    model = dequantized_by_library(path, kind)
    stacks = [name for name, own in model.named_parameters() if own.ndim == 3]
    layers = [name for name, own in model.named_modules() if name.endswith("_proj")]
    config = LoraConfig(r=2, target_modules=layers, target_parameters=stacks or None, init_lora_weights=False)
    (model := get_peft_model(model, config)).save_pretrained("start", save_embedding_layers=False)
    return model


@pytest.mark.parametrize(
    "kind",
    [
        "bnb_nf4_double",
        "bnb_int8",
        "fp8",
        "fp8_moe",
        "fp8_moe_fused",
        "mxfp4",
        "ct_int4_asymmetric",
        "ct_int4_moe",
        "gguf_q4_k",
        "gguf_q4_0_moe",
    ],
)
def test_the_weights_stay_packed_and_the_gradients_are_those_of_the_dequantized_model(
    train, checkpoint, examples, kind
):
    stock = stock_with_adapter(path := checkpoint(kind), kind)
    stock_loss(stock, examples).backward()
    settings = {"model__pretrained_model_name_or_path": path, "peft__adapter_path": "./start", **ONE_STEP}
    ours, swapped = train(**settings), train(swap={"prefetch": 0}, **settings)
    assert_same_gradients(ours.gradients[0], gradients_of(stock))
    assert_identical(swapped.gradients, ours.gradients)
    for run in (ours, swapped):
        mlp = {name: own for name, own in run.run.model.named_parameters() if "down_proj" in name}
        assert {own.dtype for name, own in mlp.items() if "lora" not in name and "bias" not in name} == {torch.uint8}


@pytest.mark.parametrize("kind", ["bnb_nf4", "fp8_moe", "mxfp4", "ct_int4", "gguf_q8_0"])
def test_a_merge_is_an_unquantized_model_and_both_exports_are_verified(train, checkpoint, cli, monkeypatch, kind):
    # On such a CPU, bitsandbytes would take a way that fails on this model's widths.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    stock = stock_with_adapter(path := checkpoint(kind), kind)
    ours = train(model__pretrained_model_name_or_path=path, peft__adapter_path="./start", swap=True, **ONE_STEP)
    for words in (["adapter"], ["merged", "--merge"]):
        assert (result := cli("export", ours.folder, "--to", *words)).status == 0, result.out + result.err
    stock.load_state_dict({f"base_model.model.{name}": own for name, own in ours.weights.items()}, strict=False)
    merged = AutoModelForCausalLM.from_pretrained("merged")
    assert not hasattr(merged.config, "quantization_config")
    torch.testing.assert_close(merged.state_dict(), stock.merge_and_unload().state_dict())


@pytest.mark.parametrize("kind", ["fp8", "mxfp4", "ct_int4", "gguf_q8_0"])
def test_the_lines_of_the_card_load_the_adapter_in_the_stock_libraries(
    train, recipe, checkpoint, examples, monkeypatch, kind
):
    path, rows = checkpoint(kind), recipe.with_name("rows.jsonl")
    ours = train(model__pretrained_model_name_or_path=path, peft=True, validation_dataset__path=rows, **ONE_STEP)
    monkeypatch.chdir(ours.folder / "model")
    lines = Path("README.md").read_text().partition("```python\n")[2].partition("messages =")[0]
    lines = lines.replace("path/to/the/base", str(path)).replace("path/to/the/folder", str(path.parent))
    exec(lines, found := {})
    assert stock_loss(found["model"].float(), examples).item() == pytest.approx(ours.validation[-1]["val_loss"], 1e-3)


def test_without_an_adapter_the_model_is_unpacked_and_trained_with_a_warning(train, checkpoint, examples, caplog):
    stock = dequantized_by_library(path := checkpoint("mxfp4"), "mxfp4")
    stock_loss(stock, examples).backward()
    ours = train(model__pretrained_model_name_or_path=path, **ONE_STEP)
    assert_same_gradients(ours.gradients[0], gradients_of(stock))
    assert "unpacked and take their full size, because there is no `peft`" in caplog.text


@pytest.mark.parametrize(("kind", "is_idle"), [("bnb_nf4", True), ("mxfp4", False)])
def test_quantization_packs_only_what_the_checkpoint_has_not(train, checkpoint, caplog, kind, is_idle):
    settings = {"model__pretrained_model_name_or_path": checkpoint(kind), "peft": True, **ONE_STEP}
    alone, both = (dict(train(quantization=own, **settings).run.model.named_parameters()) for own in (None, True))
    assert all(torch.equal(own, both[name]) for name, own in alone.items() if own.dtype is torch.uint8)
    assert both["model.layers.0.self_attn.q_proj.base_layer.weight"].dtype is torch.uint8
    assert ("quantization has no effect" in caplog.text) == is_idle


def test_a_plan_counts_the_packed_bytes(train, recipe, checkpoint, cli):
    ours = train(model__pretrained_model_name_or_path=checkpoint("mxfp4"), peft=True, **ONE_STEP)
    plan = cli("plan", ours.folder / "recipe.yaml", "--json")
    assert json.loads(plan.out)["memory"]["parts"]["weights"] == sum(own.nbytes for own in ours.run.model.parameters())


@pytest.mark.parametrize("file", ["tiny.gguf", "Q8_0/tiny.gguf"])
def test_a_gguf_file_on_the_hub_is_held_to_its_commit(train, checkpoint, hub, cli, file):
    commit = hub.commit("team/tiny", {file: (path := checkpoint("gguf_q8_0")).read_bytes()})
    names = (path, f"team/tiny/{file}")
    local, ours = (train(model__pretrained_model_name_or_path=name, peft=True, **ONE_STEP) for name in names)
    assert_identical(ours.weights, local.weights)
    assert f'"team/tiny", gguf_file="{file}", revision="{commit}"' in (ours.folder / "model/README.md").read_text()
    hub.commit("team/tiny", {file: b"other"})
    assert (result := cli("export", ours.folder, "--to", "adapter")).status == 0, result.out + result.err
    assert cli("generate", "adapter", "--prompt", "Hi", "--max-new-tokens", 2).status == 0
    with pytest.raises(RecipeError, match="there is no such file"):
        train(model__pretrained_model_name_or_path="team/tiny/absent.gguf", peft=True)


def test_a_gguf_file_can_be_planned_and_needs_no_download(recipe, checkpoint, cli):
    plan = cli("plan", recipe, f"model.pretrained_model_name_or_path={checkpoint('gguf_q8_0')}", "peft=true")
    assert plan.status == 0 and "the download" not in plan.out


@pytest.mark.parametrize("peft", [{"use_dora": True}, {"modules_to_save": ["down_proj"]}], ids=str)
def test_an_adapter_that_needs_unpacked_weights_is_verified_and_can_be_continued(train, recipe, checkpoint, cli, peft):
    settings = {"model__pretrained_model_name_or_path": checkpoint("fp8"), **ONE_STEP}
    settings["validation_dataset__path"] = recipe.with_name("rows.jsonl")
    first = train(peft=peft, **settings)
    assert (result := cli("verify", first.folder, first.folder / "model")).status == 0, result.out
    second = train(peft__adapter_path=first.folder / "model", **settings)
    assert second.validation[0]["val_loss"] == pytest.approx(first.validation[-1]["val_loss"], rel=1e-6)


@pytest.mark.parametrize(("saved", "is_warned"), [("down_proj", True), ("lm_head", False)])
def test_saving_a_layer_of_bitsandbytes_whole_gets_a_warning(train, checkpoint, caplog, saved, is_warned):
    train(model__pretrained_model_name_or_path=checkpoint("bnb_nf4"), peft__modules_to_save=[saved], **ONE_STEP)
    assert ("peft cannot load the adapter" in caplog.text) == is_warned


def test_a_format_that_cannot_be_read_is_refused_before_its_weights_are_fetched(train, saved_model, tmp_path):
    (tmp_path / "config.json").write_bytes((saved_model() / "config.json").read_bytes())
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(RecipeError, match=r"model\.pretrained_model_name_or_path is quantized with gptq"):
        train(model__pretrained_model_name_or_path=tmp_path, peft=True)
