"""`recipe-run doctor` on a stand-in device, and the plan that follows from its rates."""

import json

import pytest

from recipe_components.doctor import timing
from tests import standin

pytestmark = pytest.mark.standin


def test_doctor_passes_and_plan_goes_by_its_rates(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "SECONDS", 0.01)
    monkeypatch.setattr(timing, "NBYTES", 2**22)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    result = cli("doctor", "--json")
    found, device = json.loads(result.out), standin.KINDS[standin.active].device
    assert result.status == 0, result.err
    assert found["machine"]["device"].startswith(device)
    assert {"a step in fp16", "generation", "attention by example"} <= {check["name"] for check in found["checks"]}
    assert {"the fused RoPE", "Newton-Schulz's symmetric product"} <= found["not_available"].keys()
    assert ("a step in bf16" in found["not_available"]) == (standin.active == "cuda-no-bf16")
    assert ("to_device_bytes" in found["rates"]) == (device == "cuda")
    assert json.loads(cli("plan", "smoke/lora_swap", "--json").out)["time"]["seconds"] > 0
