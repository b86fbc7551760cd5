"""The time that `recipe-run plan` estimates, against real runs' arithmetic and times worked out by hand."""

import json
from dataclasses import replace

import pytest
import torch

from recipe_components.planning import duration, rates
from recipe_components.planning.needs import Planner
from recipe_components.planning.rates import Rates
from recipe_engine import load_recipe
from recipe_engine.mesh import mesh_for

CPU, BOUNDLESS = torch.device("cpu"), 1e30
# Three steps of four examples, each with 32 inputs and as many labels, in micro-batches of two.
EVEN = {"dataset": {"_target_": "recipe_components.data.RandomTokens", "vocab_size": 259, "sequence_length": 32}}
BLOCKS, MICRO_BATCHES = 4, 6


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def limited_by(flops=BOUNDLESS, **more):
    return Rates(**{"matmul_flops": {"fp32": flops}, "memory_bytes": BOUNDLESS, "seconds_per_block": 1e-30} | more)


@pytest.fixture
def planned(cli, recipe):
    def plan(overrides=EVEN, *flags):
        result = cli(
            "plan", recipe, "device=cpu", *(f"{key}={json.dumps(own)}" for key, own in overrides.items()), *flags
        )
        assert result.status == 0, result.err
        return json.loads(result.out)["time"] if flags else " ".join(result.out.split())

    return plan


def test_without_usable_rates_it_says_to_run_doctor(planned):
    advice = "time not known. Run `recipe-run doctor --device cpu`"
    assert advice in planned()
    limited_by().keep(CPU)
    assert advice in planned(EVEN | {"precision": "bf16"})
    rates._path(CPU).write_text('{"matmul_flops": {"fp32": 0')
    assert planned(EVEN, "--json")["seconds"] is None


def test_rates_that_were_measured_with_other_threads_are_not_used(monkeypatch):
    limited_by().keep(CPU)
    monkeypatch.setattr(rates, "threads_within_quota", lambda: 96)
    assert Rates.kept_for(CPU) is None


def test_the_matmuls_time_is_their_count_over_the_rate(planned):
    limited_by(flops=1e6).keep(CPU)
    matrices, head = BLOCKS * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48), 259 * 32
    forward = 12 * 32 * (2 * matrices + BLOCKS * 4 * 32 * 32)
    whole = 3 * forward + 12 * 32 * 6 * head
    assert planned(EVEN, "--json")["seconds"] == pytest.approx(whole / 0.85e6, rel=0.04)
    recomputed = planned(EVEN | {"activation_checkpointing": True}, "--json")
    assert recomputed["seconds"] == pytest.approx((whole + forward) / 0.85e6, rel=0.04)
    assert "what `recipe-run doctor` measured of" in planned()


def test_on_a_gpu_only_the_slowest_of_arithmetic_host_and_bus_counts(recipe, monkeypatch):
    monkeypatch.setattr(duration, "device_name", str)

    def seconds(own_rates, **overrides):
        loaded = load_recipe(recipe, EVEN | {"device": "cpu", "peft": True} | overrides)
        dry_run = duration.DryRun(loaded, mesh_for(loaded))
        needs = Planner(dry_run.mesh, 1, None).needs_of(loaded)
        dry_run.mesh = replace(dry_run.mesh, device=torch.device("cuda"))
        return duration._Estimate(dry_run, 1, needs, own_rates).as_data()["seconds"]

    arithmetic, host = seconds(limited_by(flops=1e6)), MICRO_BATCHES * BLOCKS * 100
    assert seconds(limited_by(flops=1e6, seconds_per_block=0.1)) == pytest.approx(arithmetic)
    assert seconds(limited_by(flops=1e6, seconds_per_block=100)) == pytest.approx(host)
    # With one of four blocks in memory, three and the tied embedding cross the bus for each pass of a group.
    moved = 4 * (3 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48 + 2 * 32) + 259 * 32)
    for together in (1, 2):
        swapped = seconds(limited_by(flops=1e6, to_device_bytes=10), swap={"prefetch": 0, "microbatches": together})
        assert swapped == pytest.approx(MICRO_BATCHES / together * 2 * moved / 10, rel=0.02)


def test_a_stream_has_no_estimate_and_the_plan_says_why(cli):
    limited_by().keep(CPU)
    assert "whose lengths in tokens are known" in cli("plan", "smoke/streaming", "device=cpu").out


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.42, "0.4 s"), (119, "119 s"), (234, "3.9 min"), (36_000, "10 h"), (259_200, "3.0 days")]
)
def test_times_are_given_in_a_fitting_unit(seconds, text):
    assert duration.time_text(seconds) == text
