import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from recipe_engine import RecipeError
from tests.helpers import stock_loss


def adapted(run):
    return {name.partition(".lora_")[0].removeprefix("model.layers.") for name in run.weights}


def test_the_defaults_adapt_every_linear_layer_but_the_head(train):
    ours = train(peft=True)
    config = json.loads((ours.folder / "model/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (16, 32, 0)
    assert len(adapted(ours)) == 4 * 7 and "lm_head" not in adapted(ours)


def test_targets_may_be_patterns(train):
    ours = train(peft__target_modules=["layers.[01].*.q_proj", "layers.3.mlp"])
    assert adapted(ours) == {
        "0.self_attn.q_proj",
        "1.self_attn.q_proj",
        "3.mlp.up_proj",
        "3.mlp.gate_proj",
        "3.mlp.down_proj",
    }


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
@pytest.mark.parametrize("targets", [["q_proj", "vproj"], ["vproj"], ["w1", "w3", "vproj"]])
def test_a_target_that_matches_nothing_is_refused(train, architecture, targets):
    with pytest.raises(RecipeError, match=r"peft\.target_modules has `(vproj|w1)`, which matches nothing"):
        train(architecture, peft__target_modules=targets)


@pytest.mark.parametrize(
    "settings",
    [
        {"peft__target_modules": ["q_proj", "embed_tokens"]},
        {"peft__target_modules": ["q_proj", "lm_head"]},
        {"peft__modules_to_save": ["lm_head"], "swap": True},
        {"peft__use_dora": True, "peft__dtype": "bf16"},
        {"peft": True, "swap": True, "model": {"pretrained_model_name_or_path": None, "config": "SHAPE"}},
    ],
    ids=str,
)
def test_stock_peft_gets_the_trained_loss_from_the_result(train, recipe, saved_model, examples, settings):
    if "model" in settings:
        settings = settings | {"model": settings["model"] | {"config": saved_model()}}
    ours = train(validation_dataset__path=recipe.with_name("rows.jsonl"), **settings)
    before, after = (line["val_loss"] for line in ours.validation)
    loss = stock_loss(AutoPeftModelForCausalLM.from_pretrained(ours.folder / "model"), examples).item()
    assert loss == pytest.approx(after, rel=1e-3 if "peft__dtype" in settings else 1e-5) and after < before - 0.05


def test_the_adapter_has_the_dtype_asked_for(train):
    for precision, dtype, expected in (("bf16", "fp32", torch.float32), ("fp32", "bf16", torch.bfloat16)):
        saved = load_file(train(precision=precision, peft__dtype=dtype).folder / "model/adapter_model.safetensors")
        assert {value.dtype for value in saved.values()} == {expected}


@pytest.mark.parametrize("use_dora", [False, True])
def test_training_can_start_from_a_stock_adapter(train, recipe, saved_model, examples, use_dora):
    config = LoraConfig(r=3, lora_alpha=5, target_modules=["v_proj"], modules_to_save=["norm"], use_dora=use_dora)
    stock = get_peft_model(AutoModelForCausalLM.from_pretrained(saved_model()), config)
    for parameter in stock.parameters():
        parameter.data += 0.3 * parameter.requires_grad * torch.randn_like(parameter)
    stock.save_pretrained("start")
    ours = train(peft__adapter_path="start", swap=True, validation_dataset__path=recipe.with_name("rows.jsonl"))
    assert ours.validation[0]["val_loss"] == pytest.approx(stock_loss(stock, examples).item(), rel=1e-6)
    assert all(not torch.equal(value, ours.initial[name]) for name, value in ours.weights.items())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft__rank": 8}, "peft.rank is 8, but the adapter to start from has 16"),
        ({"peft__target_modules": ["q_proj"]}, "peft.target_modules"),
        ({"model__config__num_hidden_layers": 3}, "does not fit this model"),
    ],
)
def test_an_adapter_that_disagrees_with_the_recipe_is_refused(train, change, cause):
    start = train(peft=True).folder / "model"
    with pytest.raises(RecipeError, match=cause):
        train(peft__adapter_path=start, **change)


def test_ranks_and_alphas_by_pattern_and_rslora_give_each_layer_its_scale_in_stock_peft_too(train, recipe, examples):
    sizes = {"rank": 4, "use_rslora": True, "rank_pattern": {"layers.1": 9, "mlp": 1}, "alpha_pattern": {"v_proj": 3}}
    for architecture, last in (("llama", "down_proj"), ("mixtral", "experts")):
        ours = train(architecture, peft=sizes, validation_dataset__path=recipe.with_name("rows.jsonl"))
        stock = AutoPeftModelForCausalLM.from_pretrained(ours.folder / "model")
        names = ["0.self_attn.q_proj", "0.self_attn.v_proj", f"0.mlp.{last}", f"1.mlp.{last}", "1.self_attn.v_proj"]
        layers = [stock.get_base_model().model.layers.get_submodule(name) for name in names]
        assert [(own.r["default"], own.scaling["default"]) for own in layers] == [
            (4, 4),
            (4, 1.5),
            (1, 2),
            (9, 6),
            (9, 1),
        ]
        assert stock_loss(stock, examples).item() == pytest.approx(ours.validation[-1]["val_loss"], rel=1e-5)


def test_a_size_for_layers_that_are_not_adapted_is_refused(train):
    with pytest.raises(RecipeError, match=r"peft\.rank_pattern has `mlp`, which matches nothing"):
        train(peft={"target_modules": ["q_proj"], "rank_pattern": {"mlp": 2}})


def test_loraplus_moves_b_at_a_multiple_of_each_groups_rate(train):
    start = train(peft=True).folder / "model"
    ours = train(
        peft={"adapter_path": start, "loraplus_lr_ratio": 8},
        optimizer={"_target_": "torch.optim.SGD", "lr": 0.5},
        param_groups__last={"patterns": ["layers.3"], "lr": 0.25},
        step_scheduler__max_steps=1,
    )
    for name, gradient in ours.gradients[0].items():
        rate = (0.25 if "layers.3" in name else 0.5) * (8 if "lora_B" in name else 1)
        torch.testing.assert_close(ours.weights[name], ours.initial[name] - rate * gradient)
    assert ours.training[0]["lr"] == 0.5
