"""Trained fp32 weights beside frozen 16-bit ones. `benchmarks/partly_frozen.py` takes every model type through it."""

import copy
import itertools
from pathlib import Path

import pytest
import torch
from partly_frozen import TOLERANCES, gap, gradients_from, splits, stock_gradients
from safetensors.torch import load_file
from tiny_models import save_tiny
from torch import nn
from transformers import AutoModelForImageTextToText, AutoProcessor

import recipe_engine
from recipe_components.models.mixed_precision import allow_mixed_types
from tests.helpers import assert_identical, gradients_of
from tests.parts import Recorder
from tests.vision import stock_inputs

CLASSIFY = {f"model.config.{name}_dropout_prob": 0.0 for name in ("hidden", "attention_probs")} | {
    "transforms.freeze.patterns": ["layer.0"],
    "step_scheduler.max_steps": 2,
    "callbacks.recorder._target_": "tests.parts.Recorder",
}
NORMS = {
    "layer": lambda: nn.LayerNorm(4),
    "group": lambda: nn.GroupNorm(2, 4),
    "batch": lambda: nn.BatchNorm1d(4, momentum=0.5),
}


def test_a_trained_embedding_may_feed_a_frozen_block_of_a_classifier(cli):
    def run(folder, **more):
        recipe_engine.run("smoke/classify", CLASSIFY | {"output_dir": folder} | more)
        return Recorder.latest

    ours = run("ours", precision="bf16")
    kinds = {(".layer.0." in name, own.dtype) for name, own in ours.run.model.named_parameters()}
    assert kinds == {(True, torch.bfloat16), (False, torch.float32)}
    assert gap(ours.gradients[0], run("wide", precision="fp32").gradients[0]) < TOLERANCES["bf16"]
    assert cli("generate", "ours", "--prompt", "Fine.").status == cli("export", "ours", "--to", "whole").status == 0
    exported = load_file("whole/model.safetensors")
    assert_identical({name: exported[name] for name in ours.weights}, ours.weights)


@pytest.mark.parametrize(
    ("model_type", "precision"),
    [("gpt2", "fp16"), ("nemotron", "bf16"), ("dbrx", "bf16"), ("doge", "fp16"), ("xmod", "bf16")],
)
def test_either_half_of_the_weights_gets_the_gradients_of_stock_fp32_also_when_swapped_and_recomputed(
    model_type, precision
):
    save_tiny(model_type, base := Path("base").absolute())
    expected = stock_gradients(model_type, base)
    for number, frozen in enumerate(splits(list(expected), each_kind=False)):
        settings = {"precision": precision, "transforms": {"freeze": {"patterns": frozen}}}
        found = gradients_from(base, Path(f"run{number}"), **settings)
        assert gap(found, {name: own for name, own in expected.items() if name not in frozen}) < TOLERANCES[precision]
    assert_identical(gradients_from(base, Path("swapped"), **settings, swap={"offload_activations": True}), found)


def test_deberta_trains_the_bias_that_widens_its_queries():
    def gradients(precision):
        model = {"model.config.model_type": "deberta", "model.config.pooler_hidden_size": 32, "precision": precision}
        recipe_engine.run("smoke/classify", CLASSIFY | model | {"output_dir": precision})
        return Recorder.latest.gradients[0]

    assert gap(gradients("bf16"), gradients("fp32")) < TOLERANCES["bf16"]


@pytest.mark.parametrize("frozen", ["vision_tower", "language_model"])
def test_images_are_put_among_embeddings_of_another_type(train, seeing, frozen):
    overrides = seeing("smolvlm") | {"step_scheduler": {"global_batch_size": 1, "max_steps": 1}}
    ours = train(**overrides, precision="bf16", transforms__freeze__patterns=[frozen])
    base = overrides["model.pretrained_model_name_or_path"]
    model = AutoModelForImageTextToText.from_pretrained(base)
    model(**stock_inputs(AutoProcessor.from_pretrained(base), 0)).loss.backward()
    expected = {name: own for name, own in gradients_of(model).items() if name in ours.weights}
    assert ours.training[0]["data/num_images"] and gap(ours.gradients[0], expected) < TOLERANCES["bf16"]


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", NORMS)
def test_a_norm_takes_every_mix_of_types_and_gives_the_same_bits_where_torch_took_it_already(kind, narrow):
    def outcome(norm, inputs):
        inputs = inputs.clone().requires_grad_()
        with torch.autocast("cpu", narrow):
            output = norm(inputs)
        output.backward(direction.to(output.dtype))
        return [output, inputs.grad, norm.weight.grad, norm.bias.grad, *norm.buffers()]

    torch.manual_seed(0)
    inputs, direction = (torch.randn(3, 4, 4).to(narrow) for _ in range(2))
    wide, refused = NORMS[kind](), 0
    for parameter in wide.parameters():
        parameter.data = torch.randn(4).to(narrow).float()
    expected = outcome(copy.deepcopy(wide), inputs.float())
    for of_inputs, of_weight, of_bias in itertools.product((narrow, torch.float32), repeat=3):
        stock = copy.deepcopy(wide).to(narrow)
        stock.weight.data, stock.bias.data = stock.weight.to(of_weight), stock.bias.to(of_bias)
        allow_mixed_types(ours := copy.deepcopy(stock))
        found, rounding = outcome(ours, inputs.to(of_inputs)), 4 * torch.finfo(narrow).eps
        torch.testing.assert_close(found, expected, rtol=rounding, atol=rounding, check_dtype=False)
        try:
            assert_identical(found, outcome(stock, inputs.to(of_inputs)))
        except RuntimeError:
            refused += 1
    assert 0 < refused < 8


def test_blocks_with_such_norms_are_still_compiled_only_once():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(4, dtype=torch.bfloat16)

        def forward(self, inputs):
            return self.norm(inputs) + inputs

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs, inputs = [], torch.randn(2, 4)
    allow_mixed_types(blocks := nn.ModuleList([Block(), Block()]))
    for block in blocks:
        compiled = torch.compile(block.forward, backend=backend, fullgraph=True)
        torch.testing.assert_close(compiled(inputs), nn.LayerNorm(4)(inputs) + inputs)
    assert len(graphs) == 1
