"""`recipe-run doctor`: it passes on a sound machine, and each check fails on a fault that is planted for it."""

import dataclasses
import getpass
import json
import re
import socket
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch

import recipe_components
from recipe_components import trials
from recipe_components.checkpoint import restoring
from recipe_components.doctor import collective, kernels, timing
from recipe_components.doctor.checks import carry_out
from recipe_components.doctor.runs import TinyRuns
from recipe_components.kernels import gated_mlp
from recipe_components.lm import chunked_loss
from recipe_components.lm.decoding import continuous, suitability
from recipe_components.planning.rates import Rates
from recipe_engine import Mesh

CPU = torch.device("cpu")
RUNS = ["swap of trained weights", "swap from the disk, under LoRA", "a checkpoint's round trip", "the exported result"]
ON_ANY_DEVICE = {"a step in fp32", "a step in fp16", *RUNS, "generation", "the tiled loss", "disk rate"}


@pytest.fixture(autouse=True)
def brief(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(timing, "SECONDS", 0.01)
    monkeypatch.setattr(timing, "NBYTES", 2**22)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def runs(tmp_path):
    return TinyRuns(Mesh(CPU, "fp32"), tmp_path)


def test_it_passes_on_a_cpu_with_no_network_and_leaves_only_its_rates(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it went to the network"))
    result = cli("doctor", "--device", "cpu", "--json")
    found = json.loads(result.out)
    assert result.status == 0 and all(check["ok"] is True for check in found["checks"]), result.err
    assert {check["name"] for check in found["checks"]} >= ON_ANY_DEVICE | {"a step in bf16"}
    assert {"flash attention", "an all-reduce between two devices", "bus rate"} <= found["not_available"].keys()
    assert found["versions"]["torch"] == torch.__version__
    assert Rates.kept_for(CPU).matmul_flops == found["rates"]["matmul_flops"]
    assert not list(tmp_path.iterdir())


def test_wrong_kernels_fail_and_hide_no_other_check(cli, monkeypatch):
    def crashing(*_):
        raise RuntimeError(f"cannot open {Path.home()}/plans/x.so on {socket.gethostname()} with hf_abcdefgh")

    planted = partial(dataclasses.replace, suits=lambda *_: True)
    monkeypatch.setattr(gated_mlp, "SWIGLU", planted(gated_mlp.SWIGLU, fast=lambda gate, up: gate.relu() * up))
    monkeypatch.setattr(gated_mlp, "GEGLU", planted(gated_mlp.GEGLU, fast=crashing))
    monkeypatch.setattr(TinyRuns, "check_step", crashing)
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    result = cli("doctor", "--device", "cpu")
    lines = {line[8:].partition(":")[0]: line for line in result.out.splitlines()}
    failed = {name for name, line in lines.items() if line.startswith("FAILED")}
    assert failed == {"the fused SwiGLU", "the fused GeGLU", "a step in fp32", "a step in bf16", "a step in fp16"}
    assert result.status == 1 and "5 of 21 checks failed" in result.err
    assert "differs from the plain one" in lines["the fused SwiGLU"]
    assert "RuntimeError: cannot open .../x.so on <host> with <secret>" in lines["a step in fp32"]
    assert all(lines[name].startswith("ok") for name in [*RUNS, "generation"])
    assert not re.search(rf"\b{getpass.getuser()}\b|plans|hf_abcdefgh", result.out + result.err)


def test_a_gradient_that_is_one_percent_off_fails_the_step_and_its_own_shortcut(runs, monkeypatch):
    usual = chunked_loss._CrossEntropy.backward
    planted = staticmethod(lambda ctx, factor, *rest: usual(ctx, factor * 1.01, *rest))
    monkeypatch.setattr(chunked_loss._CrossEntropy, "backward", planted)
    step = carry_out("step", partial(runs.check_step, "fp32"))
    assert step.ok is False and "differs by 1.00%" in step.detail
    failed = [name for name, check in kernels.kernel_checks(runs.mesh) if carry_out(name, check).ok is False]
    assert failed == ["the tiled loss"]


def test_a_checkpoint_that_loses_the_generators_fails(runs, monkeypatch):
    usual = restoring.read_state
    monkeypatch.setattr(
        restoring, "read_state", lambda path: {key: own for key, own in usual(path).items() if key != "rng"}
    )
    assert carry_out("checkpoint", runs.check_checkpoint).detail.startswith("the update of")


def test_generation_that_attends_to_the_padding_fails(runs, monkeypatch):
    monkeypatch.setattr(continuous, "_padding_mask", lambda lengths, width: torch.ones(len(lengths), width + 1).long())
    assert "continuous batching is left out" in carry_out("generation", runs.check_generation).detail
    monkeypatch.setattr(suitability, "_try_out", lambda model: suitability.Finding())
    assert "where the CPU would choose" in carry_out("generation", runs.check_generation).detail


def test_a_check_fails_if_it_was_right_only_because_a_kernel_was_left_out():
    wrong = dataclasses.replace(gated_mlp.SWIGLU, fast=torch.mul, suits=lambda *_: True)
    outcome = carry_out("step", lambda: str(trials.passes(wrong, CPU, torch.float32)))
    assert outcome.ok is False and "the fused SwiGLU is left out on cpu" in outcome.detail


def test_every_trial_in_the_source_is_checked():
    root = Path(recipe_components.__file__).parent
    paths = [path for path in root.rglob("*.py") if " Trial(" in path.read_text(encoding="utf-8")]
    modules = [import_module(".".join(path.relative_to(root.parent).with_suffix("").parts)) for path in paths]
    everywhere = {item for module in modules for item in vars(module).values() if isinstance(item, trials.Trial)}
    assert len(everywhere) > 10 and everywhere == set(kernels.declared_trials())


def test_an_all_reduce_between_two_real_processes(tmp_path):
    assert collective.all_reduce_between([CPU, CPU], tmp_path).startswith("exact, at ")


def test_a_device_that_is_not_there_is_refused(cli):
    result = cli("doctor", "--device", "cuda:99")
    assert result.status == 2 and "this machine has only" in result.err and not result.out
