"""oneDNN is asked for by name, so that it is tried on every processor."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoModelForCausalLM

from recipe_components.models import matmul
from recipe_components.models.matmul import CpuMatmuls, linear, multiplying
from tests.helpers import (
    about_the_cpu,
    assert_identical,
    assert_same_gradients,
    gradients_of,
    saved_as_by_the_first_release,
    stock_loss,
)

pytestmark = [about_the_cpu, pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="there is no oneDNN")]
ONEDNN = {"kernels__onednn": True}


@pytest.fixture
def products(monkeypatch):
    """The shapes of the weights that oneDNN has been given, however small."""
    found, usual = [], matmul._by_onednn
    monkeypatch.setattr(matmul, "FEWEST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(matmul, "FEWEST_TERMS", 8)
    monkeypatch.setattr(matmul, "_by_onednn", lambda *args: found.append(tuple(args[1].shape)) or usual(*args))
    return found


def test_a_linear_layer_has_torchs_values_and_its_first_and_second_derivatives(products):
    def results(layer):
        torch.manual_seed(0)
        parts = [torch.randn(shape, requires_grad=True) for shape in [(2, 9, 16), (12, 32), (12,)]]
        output = layer(parts[0], parts[1][:, ::2], parts[2]).mul_(2)
        first = torch.autograd.grad(output.sin().sum(), parts, create_graph=True)
        return output, first, torch.autograd.grad(sum(own.square().sum() for own in first), parts)

    with multiplying(CpuMatmuls(by_onednn=True)):
        torch.testing.assert_close(results(linear), results(F.linear), rtol=1e-3, atol=1e-2)
    assert {(12, 16), (16, 12), (16, 18)} <= set(products)


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
@pytest.mark.parametrize("is_adapted", [False, True], ids=["full", "lora"])
def test_onednn_gives_the_stock_libraries_gradients(train, saved_model, examples, products, architecture, is_adapted):
    stock, settings = AutoModelForCausalLM.from_pretrained(saved_model(architecture), attn_implementation="eager"), {}
    if is_adapted:
        settings["peft__adapter_path"] = train(architecture, peft=True, kernels__onednn=False).folder / "model"
        stock = PeftModel.from_pretrained(stock, settings["peft__adapter_path"], is_trainable=True)
    stock_loss(stock, examples[:4]).backward()
    assert not products
    ours = train(architecture, **ONEDNN, **settings, step_scheduler__max_steps=1)
    assert_same_gradients(ours.gradients[0], gradients_of(stock))
    assert {(48, 32), (32, 48), stock.get_output_embeddings().weight.shape} <= set(products)


@pytest.mark.parametrize(
    ("settings", "swap"),
    [
        ({}, {"prefetch": 0}),
        ({"peft": {"dropout": 0.1, "target_modules": ["q_proj", "down_proj"]}}, {"by_parts": True}),
        ({"peft": True, "quantization": True}, {"memory": "64GiB"}),
    ],
    ids=["full", "lora", "qlora"],
)
def test_swap_and_recomputation_change_no_bit_under_onednn(train, products, settings, swap):
    swapped = train(**ONEDNN, **settings, swap=swap | {"offload_activations": True})
    assert (48, 32) in products
    assert_identical(swapped.gradients, train(**ONEDNN, **settings).gradients)


@pytest.mark.parametrize("peft", [None, {"rank": 4}], ids=["full", "lora"])
def test_recomputation_leaves_out_the_product_of_a_blocks_last_layer(train, products, peft):
    def counts(**settings):
        products.clear()
        train(**ONEDNN, peft=peft, step_scheduler__max_steps=1, **settings)
        return products.count((48, 32)), products.count((32, 48))

    (widening, narrowing), usual = counts(activation_checkpointing=True), counts()
    assert widening > usual[0] and narrowing == usual[1]


def test_a_run_of_the_first_release_goes_on_with_torchs_own_matmuls(train, products):
    one_step = {"step_scheduler__max_steps_this_run": 1}
    with saved_as_by_the_first_release():
        train(**ONEDNN, **one_step, output_dir="old")
    train(**ONEDNN, **one_step, output_dir="new")
    for _ in range(2):
        products.clear()
        train(**ONEDNN, **one_step, output_dir="old")
        assert not products
    train(**ONEDNN, output_dir="new")
    assert products


def test_attention_in_16_bits_multiplies_in_fp32_on_a_cpu(train, monkeypatch):
    types, usual = [], torch.bmm
    monkeypatch.setattr(torch, "bmm", lambda left, right: types.append(left.dtype) or usual(left, right))
    for kernels, dtype in [(True, torch.float32), (None, torch.bfloat16)]:
        train(precision="bf16", kernels=kernels, step_scheduler__max_steps=1)
        assert types[-1] is dtype


@pytest.mark.parametrize(
    ("vendor", "capability", "is_faster"),
    [("AuthenticAMD", "AVX512", True), ("AuthenticAMD", "AVX2", False), ("GenuineIntel", "AVX512", False)],
)
def test_onednn_is_the_default_only_where_mkl_leaves_avx512_unused(
    tmp_path, monkeypatch, vendor, capability, is_faster
):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nvendor_id\t: {vendor}\n")
    monkeypatch.setattr(matmul, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    assert matmul.is_onednn_faster.__wrapped__() is is_faster


KEPT_SHAPES = """
import torch
from recipe_components.models.matmul import _by_onednn, limit_kept_shapes

limit_kept_shapes(3)
for rows in (1, 2, 1, 3, 4, 5, 6, 1):
    _by_onednn(torch.ones(rows, 64), torch.ones(64, 64))
"""


def test_onednn_forgets_the_code_of_old_shapes():
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE_CAPACITY")}
    environment["ONEDNN_VERBOSE"] = "profile_create"
    lines = subprocess.check_output([sys.executable, "-c", KEPT_SHAPES], env=environment, text=True).splitlines()
    assert sum("cache_miss,cpu,inner_product" in line and "mb1ic64" in line for line in lines) == 2
