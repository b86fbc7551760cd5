"""What is particular to a Mac."""

import json
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from recipe_components.storage import tensor_files
from recipe_components.storage.safetensors_files import write_safetensors
from recipe_components.swap.budget import bytes_in_use
from recipe_engine import RecipeError
from recipe_engine.mesh import choose_mesh
from tests.helpers import assert_identical, assert_same_gradients, target
from tests.quantized import quantize, save_tiny
from tests.standin.runs import only_on

pytestmark = [pytest.mark.standin, only_on("mps")]
ONE_STEP = {"precision": "fp32", "step_scheduler__max_steps": 1}
GIB = 2**30


def test_a_view_that_is_cast_on_its_way_to_a_file_keeps_its_values(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "PIECE_ELEMENTS", 8)
    monkeypatch.setattr(tensor_files, "_ELEMENTS_IN_ROWS", 8)
    values = torch.randn(6, 4).half()
    view, expected = values.to("mps")[1:], values[1:].float()
    write_safetensors({"view": view}, tmp_path / "file", {"view": torch.float32})
    (stored := tensor_files.StoredTensor(tensor_files.working_file(tmp_path), 0, torch.float32, (5, 4))).write(view)
    computed = tensor_files.on_demand(lambda: view, torch.float32, (5, 4))
    results = [load_file(tmp_path / "file")["view"], stored.read(), computed.read()]
    assert_identical([*results, torch.cat(list(tensor_files.rows_of(view)))], [expected] * 4)


def test_attention_by_blocks_reads_no_memory_that_it_has_not_written(train):
    ours, expected = (train("gemma2", device=device, **ONE_STEP) for device in ("mps", "cpu"))
    assert ours.run.objective.attention_per_example  # A trial would have given it up.
    assert_same_gradients(ours.gradients[0], expected.gradients[0])


def test_recomputation_draws_the_same_dropout(train):
    settings = {"device": "mps", "model__config__attention_dropout": 0.3, "step_scheduler__max_steps": 2}
    assert_identical(train(activation_checkpointing=True, **settings).gradients, train(**settings).gradients)


def test_a_mixture_of_experts_logs_its_load_and_moves_its_biases(train):
    ours, expected = (train("deepseek_v3", device=device, **ONE_STEP) for device in ("mps", "cpu"))
    assert ours.training[0]["moe/max_load"] == expected.training[0]["moe/max_load"] > 1
    biases = [
        {key: item.cpu() for key, item in run.run.model.named_buffers() if "bias" in key} for run in (ours, expected)
    ]
    assert_identical(*biases)


@pytest.mark.parametrize("kind", ["fp8_ue8m0", "mxfp4"])
def test_a_base_that_is_stored_in_float8_trains(train, kind, tmp_path):
    path = quantize(save_tiny(kind, tmp_path / "plain"), kind, tmp_path / "quantized")
    settings = {"model__pretrained_model_name_or_path": path, "peft__rank": 2, **ONE_STEP}
    ours, expected = (train(device=device, **settings) for device in ("mps", "cpu"))
    assert_same_gradients(ours.gradients[0], expected.gradients[0])


@pytest.mark.parametrize(
    ("words", "place"),
    [
        ("--optimizer._target_ bitsandbytes.optim.AdamW8bit", "optimizer"),
        ("--optimizer._target_ bitsandbytes.optim.Lion --optimizer.optim_bits 8", "optimizer"),
        ("--optimizer._target_ bitsandbytes.optim.PagedAdamW32bit", "optimizer"),
        ("--optimizer._target_ torchao.optim.AdamWFp8", "optimizer"),
        ("--optimizer._target_ pytorch_optimizer.ROSE", "optimizer.compute_dtype"),
        ("--fp8 true", "fp8"),
        ("--peft true --swap.storage_dtype fp8", "swap.storage_dtype"),
    ],
)
def test_check_refuses_what_cannot_run_and_the_remedy_passes(cli, words, place):
    result = cli("check", "smoke/full", *words.split())
    assert result.status == 2 and f"{place} cannot" in result.err and "--device cpu" in result.err
    assert cli("check", "smoke/full", *words.split(), "--device", "cpu").status == 0


def test_an_optimizer_inside_another_is_refused_too(train):
    inner = target("bitsandbytes.optim.AdamW8bit", _partial_=True)
    with pytest.raises(RecipeError, match=r"optimizer\.inner cannot run on mps"):
        train(device="auto", optimizer=target("StateOnHost", inner=inner, lr=None))


def test_a_run_from_another_device_opens_whatever_it_was_trained_with(train, cli):
    folder = train(optimizer=target("bitsandbytes.optim.AdamW8bit"), **ONE_STEP).folder
    recipe = folder / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("device: cpu", "device: auto"))
    assert cli("generate", folder, "--prompt", "hi", "--max-new-tokens", 2).status == 0


def test_a_run_that_began_in_fp32_goes_on_in_it(train, monkeypatch):
    settings = {"device": "mps", "step_scheduler__max_steps": 2}
    with monkeypatch.context() as before_bf16:
        before_bf16.setattr(torch.backends.mps, "is_macos_or_newer", lambda major, minor: False)
        train(output_dir="run", step_scheduler__max_steps_this_run=1, **settings)
    resumed = train(output_dir="run", **settings)
    assert resumed.summary["precision"] == "fp32"
    assert_identical(resumed.weights, train(precision="fp32", **settings).weights)


def test_the_peak_counts_the_process_and_what_the_gpu_has_freed():
    mesh = choose_mesh("mps", "auto")
    torch.accelerator.reset_peak_memory_stats()
    held = torch.mps.current_allocated_memory()
    torch.empty(GIB // 8, dtype=torch.uint8, device="mps")
    process = choose_mesh("cpu", "auto").peak_memory_gib()
    assert mesh.peak_memory_gib() == pytest.approx(process + held / GIB + 1 / 8, abs=0.01)


def test_a_budget_counts_the_process_too(train):
    assert bytes_in_use(torch.device("mps")) > 0.9 * psutil.Process().memory_info().rss
    with pytest.raises(RecipeError, match="the smallest that can work"):
        train(device="mps", swap__memory="128MiB")


@pytest.mark.parametrize(("free", "expected"), [(4, 4), (100, 16)])
def test_a_plan_has_what_is_free_up_to_what_the_gpu_may_take(cli, recipe, monkeypatch, free, expected):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free * GIB))
    monkeypatch.setattr("recipe_components.models.device_memory.cgroup_memory", list)
    memory = json.loads(cli("plan", recipe, "--device", "mps", "--swap.store", "host", "--json").out)["memory"]
    process = psutil.Process().memory_info().rss
    assert memory["available"] - expected * GIB == pytest.approx(process, rel=0.2)
    assert memory["parts"]["the program"] > 0.8 * process and memory["parts"]["swap's store"] > 0


def test_weights_that_a_file_holds_in_float8_are_swapped_in_a_type_that_a_mac_has(train, saved_model):
    settings = {"model__pretrained_model_name_or_path": saved_model("llama", torch.float8_e4m3fn), "peft": True}
    ours, expected = (train(**settings, **ONE_STEP, device=device, swap=True) for device in ("mps", "cpu"))
    assert_same_gradients(ours.gradients[0], expected.gradients[0])
