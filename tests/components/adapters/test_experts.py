import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from recipe_components.checkpoint import export_checkpoint
from recipe_engine import RecipeError
from tests.helpers import assert_identical, gradients_of, stock_loss
from tests.quantized import rounded_by_bitsandbytes

ONE_STEP = {"step_scheduler": {"global_batch_size": 7, "max_steps": 1}}


def adapted(run):
    """The rank of each weight that the first block with experts has an adapter on, by what the result says."""
    config = json.loads((run.folder / "model/adapter_config.json").read_text())
    names = [*config["target_modules"], *(config["target_parameters"] or ())]
    ranks = {name: config["rank_pattern"].get(name, config["r"]) for name in names}
    return {name.removeprefix("model.layers.1."): rank for name, rank in ranks.items() if ".layers.1." in name}


def started(train, architecture, **settings):
    """An adapter whose B is not zero, so that both matrices get a gradient."""
    return train(architecture, peft={"rank": 3} | settings).folder / "model"


def test_the_default_adapts_routed_and_shared_experts_but_no_router_and_says_so(train, capsys):
    found = adapted(train("deepseek_v3", peft=True))
    assert {name for name in found if "mlp" in name} == {
        *(f"mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")),
        *(f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")),
    }
    assert set(found.values()) == {16}
    train("deepseek_v3", peft={"exclude_modules": ["experts"]})
    first, second = (part.partition("\ndevice")[0] for part in "".join(capsys.readouterr()).split("\nadapted")[1:])
    assert "mlp.experts.gate_up_proj" in first.partition("not adapted")[0]
    assert "not adapted mlp.experts.gate_up_proj (3" in second


@pytest.mark.parametrize("architecture", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (["experts"], {"mlp.experts.gate_up_proj": 2, "mlp.experts.down_proj": 2}),
        (["gate_proj", "up_proj", "q_proj"], {"mlp.experts.gate_up_proj": 4, "self_attn.q_proj": 2}),
        (["w2", "ROUTER"], {"mlp.experts.down_proj": 2, "mlp.ROUTER.weight": 2}),
        (["mlp"], {"mlp.experts.gate_up_proj": 2, "mlp.experts.down_proj": 2}),
    ],
    ids=str,
)
def test_experts_and_routers_are_named_alike_in_every_family(train, recipe, examples, architecture, targets, expected):
    router = "gate" if architecture == "mixtral" else "router"
    peft = {"rank": 2, "target_modules": [name.replace("ROUTER", router) for name in targets]}
    ours = train(architecture, peft=peft, validation_dataset__path=recipe.with_name("rows.jsonl"), **ONE_STEP)
    assert adapted(ours) == {name.replace("ROUTER", router): rank for name, rank in expected.items()}
    loss = stock_loss(AutoPeftModelForCausalLM.from_pretrained(ours.folder / "model"), examples).item()
    assert loss == pytest.approx(ours.validation[-1]["val_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("architecture", "settings", "expected"),
    [
        ("mixtral", {"exclude_modules": ["w2"]}, {"gate_up_proj": 4}),
        ("mixtral", {"rank_pattern": {"w2": 1}}, {"gate_up_proj": 4, "down_proj": 1}),
        ("deepseek_v3", {"exclude_modules": ["gate_proj", "up_proj"]}, {"down_proj": 4}),
        ("deepseek_v3", {"rank_pattern": {"gate_proj": 2, "up_proj": 2}}, {"gate_up_proj": 2, "down_proj": 4}),
    ],
    ids=str,
)
def test_the_other_names_of_experts_also_exclude_and_size_them(train, architecture, settings, expected):
    found = adapted(train(architecture, peft={"rank": 4} | settings, **ONE_STEP))
    assert {name.rpartition(".")[2]: rank for name, rank in found.items() if ".experts." in name} == expected


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"target_modules": ["q_proj", "gate_proj"]}, "half of the experts' gate_up_proj"),
        ({"rank_pattern": {"w1": 2, "w3": 4}}, "rank_pattern differs between the halves"),
        ({"target_modules": ["q_proj", "experts"], "use_dora": True}, "no place for DoRA on fused experts"),
        ({"target_modules": ["q_proj", "gate"], "dropout": 0.1}, "dropout cannot reach their input"),
    ],
)
def test_what_cannot_be_adapted_is_refused_with_the_reason(train, settings, cause):
    with pytest.raises(RecipeError, match=cause):
        train("mixtral", peft=settings)


def test_dora_by_default_leaves_the_experts_alone_and_says_why(train, caplog):
    ours = train("gpt_oss", peft={"use_dora": True}, **ONE_STEP)
    assert not any("experts" in name for name in ours.weights)
    assert "leaves mlp.experts.down_proj, mlp.experts.gate_up_proj alone, because" in caplog.text


def test_dropout_reaches_the_experts_in_training_only_and_the_result_still_loads(train, recipe, examples):
    settings = {"validation_dataset__path": recipe.with_name("rows.jsonl"), "peft__target_modules": ["experts"]}
    plain, dropping = (train("mixtral", peft__dropout=rate, **settings) for rate in (0, 0.5))
    assert all(not torch.allclose(own, plain.gradients[1][name]) for name, own in dropping.gradients[1].items())
    loss = stock_loss(AutoPeftModelForCausalLM.from_pretrained(dropping.folder / "model"), examples).item()
    assert loss == pytest.approx(dropping.validation[-1]["val_loss"], rel=1e-5)


def test_the_arithmetic_grows_with_the_tokens_and_not_with_the_experts(train):
    def flops(experts):
        config = {"model_type": "mixtral", "vocab_size": 259, "hidden_size": 30, "intermediate_size": 50}
        config |= {"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 3}
        model = {"pretrained_model_name_or_path": None, "config": config | {"num_local_experts": experts}}
        layer = train(model=model, peft=True, **ONE_STEP).run.model.model.layers[0].mlp.experts.cpu()
        with FlopCounterMode(display=False) as counter:
            layer(torch.randn(5, 30), torch.tensor([[0, 3]] * 5), torch.ones(5, 2)).sum().backward()
        return counter.get_total_flops()

    assert flops(64) == flops(4) > 0


@pytest.mark.parametrize(
    ("architecture", "quant_type"), [("mixtral", "nf4"), ("gpt_oss", "int8"), ("llama4_text", "fp4")]
)
def test_qlora_packs_the_experts_and_has_the_gradients_of_the_dequantized_model(
    train, saved_model, examples, architecture, quant_type
):
    stock, start = AutoModelForCausalLM.from_pretrained(saved_model(architecture)), started(train, architecture)
    for name, weight in stock.model.layers.named_parameters():
        if name.endswith(("_proj", "_proj.weight")):
            matrices = [
                rounded_by_bitsandbytes(matrix, quant_type) for matrix in weight.data.view(-1, *weight.shape[-2:])
            ]
            weight.data = torch.stack(matrices).view_as(weight)
    stock = PeftModel.from_pretrained(stock, start, is_trainable=True)
    stock_loss(stock, examples).backward()
    settings = {"peft__adapter_path": start, "quantization__quant_type": quant_type, **ONE_STEP}
    ours, swapped = train(architecture, **settings), train(architecture, swap=True, **settings)
    torch.testing.assert_close(ours.gradients[0], gradients_of(stock), rtol=1e-3, atol=1e-6)
    assert_identical(swapped.gradients, ours.gradients)
    stacks = [own for name, own in ours.run.model.named_parameters() if name.endswith("_proj")]
    assert len(stacks) == 8 and {own.dtype for own in stacks} == {torch.uint8}

    export_checkpoint(swapped.folder, "merged", merge=True)
    stock.load_state_dict({f"base_model.model.{name}": own for name, own in ours.weights.items()}, strict=False)
    merged = AutoModelForCausalLM.from_pretrained("merged").state_dict()
    torch.testing.assert_close(merged, stock.merge_and_unload().state_dict())


def test_in_bf16_swapping_leaves_the_experts_adapter_unchanged(train):
    resident, swapped = (train("gpt_oss", peft=True, precision="bf16", swap=own) for own in (None, True))
    assert_identical(*(load_file(run.folder / "model/adapter_model.safetensors") for run in (swapped, resident)))
