"""The callbacks that look inside a run."""

import json
from contextlib import contextmanager

import pynvml
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from recipe_components.diagnostics import machine, profilers, read_batches
from recipe_engine import Callback, RecipeError, load_recipe
from tests import standin
from tests.helpers import EVERY_DIAGNOSTIC, assert_identical, assert_same_run, later, read_jsonl, target

AT_1 = {"steps": [1]}
ONE_STEP = {"step_scheduler__max_steps": 1}


def lines(run, name):
    return read_jsonl(run.folder / f"diagnostics/{name}.jsonl")


def described(tensor):
    values = tensor.detach().double()
    figures = {"mean": values.mean(), "std": values.std(correction=0), "rms": values.square().mean().sqrt()}
    return {key: float(item) for key, item in (figures | {"max_abs": values.abs().max()}).items()}


@pytest.mark.parametrize(
    "more",
    [
        {"peft": {"dropout": 0.1}, "activation_checkpointing": True},
        {"swap": True, "clip_grad_norm": {"max_norm": 0.1}},
        {"optimizer__lr": None, "optimizer": target("GradientRelease", inner=later("Muon"))},
    ],
    ids=["lora", "swap", "release"],
)
def test_every_diagnostic_together_leaves_the_run_bit_identical(long_run, more):
    everything = EVERY_DIAGNOSTIC | {"activation_stats": {"steps": [2, 3], "modules": ["layers", "lm_head"]}}
    long_run(
        output_dir="run",
        callbacks=everything,
        step_scheduler__ckpt_every_steps=2,
        **more,
        callbacks__raise=None,
        step_scheduler__max_steps_this_run=2,
    )
    watched = long_run(output_dir="run", callbacks=everything, **more)
    assert_same_run(watched, long_run(**more))
    for name in ("activations", "parameters", "times", "flops", "memory", "traces", "batches"):
        assert [line["step"] for line in lines(watched, name)] == [2, 3]
    assert not any(module._forward_hooks for module in watched.run.model.model.layers[0].self_attn.modules())


def test_lines_after_the_checkpoint_are_not_written_twice(long_run):
    settings = {"output_dir": "run", "callbacks__memory_use": {"every": 1}}
    with pytest.raises(ZeroDivisionError):
        long_run(callbacks__raise__step=4, **settings)
    written = lines(long_run(**settings), "memory")
    assert [line["step"] for line in written] == [1, 2, 3, 4, 5, 6]
    assert 0.1 < written[0]["process_gib"] <= written[0]["peak_gib"] + 0.01 < written[0]["host_total_gib"]


def test_activations_are_those_of_the_stock_model_and_recomputation_does_not_count_twice(train, saved_model, examples):
    plain = {"objective__attention_per_example": False, "step_scheduler__local_batch_size": 1}
    dataset = {"_target_": "tests.parts.Rows", "path": None, "rows": [[5, 6, 7, 8], [9, 10, 11]]}
    watching = {"callbacks__activation_stats": AT_1 | {"modules": ["layers.1.mlp"]}, "activation_checkpointing": True}
    ours = train(dataset=dataset, **watching, **plain, **ONE_STEP)
    model, outputs = AutoModelForCausalLM.from_pretrained(saved_model()), []
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda module, args, output: outputs.append(output[0]))
    for row in dataset["rows"]:
        model(torch.tensor([row[:-1]]))
    (line,) = lines(ours, "activations")
    assert line["modules"]["model.layers.1.mlp.up_proj"] == pytest.approx(described(torch.cat(outputs)), rel=1e-4)
    (watcher,) = (item for item in ours.run.callbacks.members if hasattr(item, "moments"))
    assert watcher.moments["model.layers.1.mlp.up_proj"].count == 5 * 48 and len(line["modules"]) == 5


@pytest.mark.parametrize("swap", [None, True])
def test_a_parameters_statistics_are_those_of_its_tensors(train, swap):
    ours = train(
        callbacks__parameter_stats=AT_1 | {"patterns": ["layers.2"]},
        clip_grad_norm={"max_norm": 0.1},
        swap=swap,
        **ONE_STEP,
    )
    name, ((line,), (gradients,)) = "model.layers.2.mlp.up_proj.weight", (lines(ours, "parameters"), ours.gradients)
    weight, update, gradient = ours.weights[name], ours.weights[name] - ours.initial[name], gradients[name]
    expected = {
        "weight": described(weight) | {"norm": float(weight.norm())},
        "gradient": described(gradient) | {"norm": float(gradient.norm())},
        "update": described(update) | {"norm": float(update.norm()), "relative": float(update.norm() / weight.norm())},
        "optimizer/exp_avg": described(0.1 * gradient),
        "optimizer/exp_avg_sq": described(0.001 * gradient**2),
    }
    assert line["parameters"][name] == {kind: pytest.approx(own, rel=1e-3, abs=0) for kind, own in expected.items()}
    assert len(line["parameters"]) == 9


@pytest.mark.parametrize("more", [{}, {"transforms__freeze__patterns": ["mlp"]}], ids=["full", "partly_frozen"])
def test_flops_are_those_that_torchs_own_counter_finds_in_the_stock_model(train, saved_model, more):
    rows = torch.arange(10, 78).view(4, 17)
    dataset = {"_target_": "tests.parts.Rows", "path": None, "rows": rows.tolist()}
    (line,) = lines(train(dataset=dataset, callbacks__flops=AT_1 | {"peak_tflops": 2}, **more, **ONE_STEP), "flops")
    model = AutoModelForCausalLM.from_pretrained(saved_model(), attn_implementation="eager")
    for layer in model.model.layers if more else ():
        layer.mlp.requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        model(rows[:, :-1]).logits.sum().backward()
    assert line["flops"] == pytest.approx(counter.get_total_flops(), rel=1e-3)
    assert line["mfu"] == line["tflops_per_rank"] / 2 > 0


class Clock(Callback):
    """Moves on by a different power of ten in each part of the step."""

    now = 0.0

    def __init__(self, optimizer):
        optimizer.register_step_pre_hook(lambda *call: self._wait(1000))

    def _wait(self, seconds):
        Clock.now += seconds

    def before_step(self, run):
        run.metrics.started = Clock.now - 1

    @contextmanager
    def around_microbatch(self, run, is_last):
        self._wait(10)
        yield

    def after_backward(self, run):
        self._wait(100)


def test_a_steps_time_is_put_down_to_the_right_parts(train, monkeypatch):
    monkeypatch.setattr("recipe_components.diagnostics.base.perf_counter", lambda: Clock.now)
    ours = train(callbacks={"clock": {"_target_": Clock}, "step_times": AT_1}, swap=True, **ONE_STEP)
    expected = {"data_s": 1, "forward_backward_s": 20, "gradients_s": 100, "optimizer_s": 1000, "step_s": 1121}
    assert (expected | {"swap_s": ours.training[0]["swap/stall_s"]}).items() <= lines(ours, "times")[0].items()


def test_a_chosen_step_leaves_its_trace_and_its_batches_even_if_it_fails(train, examples):
    ours = train(callbacks={"trace": {"steps": [2]}, "save_batches": {"steps": [2]}})
    folder = ours.folder / "diagnostics"
    names = [
        event.get("name")
        for event in json.loads((folder / lines(ours, "traces")[0]["file"]).read_text())["traceEvents"]
    ]
    assert [names.count(name) for name in ("step 1", "step 2", "forward and backward", "optimizer")] == [0, 1, 2, 1]
    batches = read_batches(folder / lines(ours, "batches")[0]["file"])
    assert torch.equal(
        torch.cat([batch["labels"] for batch in batches], 1), torch.cat([labels for _, labels in examples[4:]], 1)
    )
    with pytest.raises(ZeroDivisionError):
        train(
            output_dir="failed",
            callbacks={"trace": AT_1, "save_batches": AT_1, "raise": {"_target_": "tests.parts.Raise", "step": 1}},
        )
    assert len(read_batches("failed/diagnostics/batches_step_000001.json")) == 2
    assert not torch.autograd.profiler._is_profiler_enabled
    with pytest.raises(RecipeError, match="needs to be told when"):
        load_recipe("smoke/full", {"callbacks.trace": True})


def test_energy_and_nvtx_with_stand_ins_for_the_gpu(train, monkeypatch):
    counter, calls = iter([5000, 7000, 13000]), []
    monkeypatch.setattr(machine, "_uuid_of", lambda device: "abc")
    monkeypatch.setattr(profilers, "_has_nvtx", lambda device: True)
    for name in ("nvmlInit", "nvmlShutdown"):
        monkeypatch.setattr(pynvml, name, lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-abc": counter}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", next)
    for owner, names in ((torch.cuda.nvtx, ("range_push", "range_pop")), (torch.cuda.profiler, ("start", "stop"))):
        for name in names:
            monkeypatch.setattr(owner, name, lambda text=name: calls.append(text))
    ours = train(callbacks={"energy": {"steps": [1, 3]}, "nvtx": {"steps": [2]}}, step_scheduler__local_batch_size=4)
    assert [(line["joules"], line["total_joules"]) for line in lines(ours, "energy")] == [(2, 2), (6, 8)]
    assert calls == [
        "start",
        "step 2",
        "forward and backward",
        "range_pop",
        "optimizer",
        "range_pop",
        "range_pop",
        "stop",
    ]


@pytest.mark.gpu
def test_every_diagnostic_runs_on_a_gpu(train):
    settings = {"device": "cuda", "kernels__deterministic": True}
    ours = train(callbacks=EVERY_DIAGNOSTIC, **settings)
    assert_identical(ours.weights, train(**settings).weights)
    assert lines(ours, "memory")[0]["allocated_gib"] > 0
    assert standin.active or lines(ours, "energy")[-1]["total_joules"] >= 0  # A stand-in has no driver to ask.
