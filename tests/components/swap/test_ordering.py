"""The order of transfers and arithmetic, on a simulated asynchronous device that the real scheduler drives."""

from contextlib import suppress

import pytest
import torch

from recipe_components.lm import chunked_loss
from recipe_components.storage import bus
from recipe_components.storage.tensor_files import HostMemory, TensorFile
from recipe_components.swap import layer_swap
from recipe_engine.errors import TrainingError
from tests.helpers import assert_identical
from tests.simulated_device import SimulatedDevice


@pytest.fixture
def settings(saved_model):
    model = {"pretrained_model_name_or_path": saved_model("llama", torch.bfloat16)}
    # With no trial passes, a planted bug is met in training.
    plain = {"attention_per_example": False, "chunked_logits": False}
    steps = {"max_steps": 2, "global_batch_size": 1}
    return {"device": "cpu", "model": model, "objective": plain, "step_scheduler": steps, "checkpoint": None}


@pytest.fixture
def train_on(train, settings, monkeypatch):
    def run(device, **overrides):
        def watched(usual, writes):
            return lambda own, at, data: device.host_uses(own.view[at:][: len(data)], writes) or usual(own, at, data)

        read = TensorFile.read_into
        with monkeypatch.context() as patch, device:
            patch.setattr(layer_swap, "backend_for", lambda *_: device)
            patch.setattr(TensorFile, "read_into", lambda *args: device.host_uses(args[2]) or read(*args))
            patch.setattr(HostMemory, "write", watched(HostMemory.write, writes=True))
            patch.setattr(HostMemory, "read_into", watched(HostMemory.read_into, writes=False))
            return train(**settings, **overrides)

    return run


@pytest.mark.parametrize("peft", [{"rank": 2}, None], ids=["lora", "full"])
@pytest.mark.parametrize("store", ["disk", "host"])
def test_no_access_races_and_the_result_is_exact(train, train_on, settings, peft, store):
    resident = train(**settings, peft=peft)
    variants = {"prefetch": 0}, {"prefetch": 1, "offload_activations": True}, {"prefetch": 1, "resident": [1]}, {}
    for seed, swap in enumerate([*variants, {"by_parts": True}] if peft else variants):
        device = SimulatedDevice(seed)
        assert_identical(train_on(device, peft=peft, swap={"store": store, **swap}).weights, resident.weights)
        assert device.accesses and not device.races


@pytest.fixture
def streaming(settings, monkeypatch):
    """Everything crosses the bus: the head in tiles for several chunks, rows, inputs, gradients and state."""
    monkeypatch.setattr(chunked_loss, "tiling_on", lambda device: chunked_loss.Tiling(100, 259 * 8, spares_reads=True))
    settings |= {"objective": {"attention_per_example": False}, "clip_grad_norm": {"max_norm": 0.1}, "checkpoint": True}
    settings["step_scheduler"] |= {"global_batch_size": 2, "local_batch_size": 1}
    return {"store": "host", "prefetch": 1, "offload_activations": True}


@pytest.mark.parametrize("peft", [{"rank": 2}, None], ids=["lora", "full"])
def test_what_crosses_the_bus_beside_the_blocks_is_in_order_too(train, train_on, settings, streaming, peft):
    device = SimulatedDevice(0)
    assert_identical(train_on(device, peft=peft, swap=streaming).weights, train(**settings, peft=peft).weights)
    assert not device.races


@pytest.mark.parametrize(
    ("method", "broken", "race"),
    [
        ("settle", lambda own: None, ("copy", "main")),
        ("put", lambda own, *pair, put=bus.Bus.put: put(own, *pair) or own.under_way.clear(), ("copy", "compute")),
    ],
    ids=["the host reads early", "a tensor is freed as it leaves"],
)
def test_each_planted_bug_in_the_bus_is_caught(train_on, streaming, monkeypatch, method, broken, race):
    monkeypatch.setattr(bus.Bus, method, broken)
    with suppress(TrainingError):
        train_on(device := SimulatedDevice(0), swap=streaming)
    assert race in device.races


class ComputeDoesNotWaitForTheCopy(SimulatedDevice):
    race = "copy", "compute"

    def wait(self, stream, event):
        if stream != "compute":
            super().wait(stream, event)


class CopyDoesNotWaitForTheSlot(SimulatedDevice):
    race = "compute", "copy"

    def wait(self, stream, event):
        if stream != "copy":
            super().wait(stream, event)


class HostReusesTheStagingBufferEarly(SimulatedDevice):
    race = "copy", "reader"

    def host_wait(self, event):
        pass


class FreeIsRecordedBeforeTheCompute(SimulatedDevice):
    race = "compute", "copy"
    at_last_arrival = None

    def wait(self, stream, event):
        super().wait(stream, event)
        if stream == "compute":
            self.at_last_arrival = super().record("compute")

    def record(self, stream):
        return (stream == "compute" and self.at_last_arrival) or super().record(stream)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "bug",
    [
        ComputeDoesNotWaitForTheCopy,
        CopyDoesNotWaitForTheSlot,
        HostReusesTheStagingBufferEarly,
        FreeIsRecordedBeforeTheCompute,
    ],
)
def test_each_planted_ordering_bug_is_caught(train_on, bug, seed):
    device = bug(seed)
    with suppress(TrainingError):  # The wrong weights may make the loss NaN.
        train_on(device, peft={"rank": 2}, swap__prefetch=1)
    assert bug.race in device.races
