"""What crosses the bus beside the blocks starts ahead of need, and pins no more memory than it fills."""

import gc
from functools import partial

import pytest
import torch

from recipe_components.lm import chunked_loss
from recipe_components.optim import GradientRelease, StateOnHost, per_parameter
from recipe_components.storage import pinned
from recipe_components.storage.bus import Bus
from recipe_components.swap.activations import ActivationStore
from recipe_components.swap.store import Store
from recipe_engine.rng import CPU
from tests.helpers import assert_identical
from tests.simulated_device import SimulatedDevice


class Noting(SimulatedDevice):
    """Notes the size of each copy, and of each staging buffer."""

    def __init__(self):
        super().__init__(0)
        self.copied, self.staged = [], []

    def copy(self, source, destination):
        self.copied.append(source.nbytes)
        super().copy(source, destination)

    def staging_buffer(self, nbytes):
        self.staged.append(nbytes)
        return super().staging_buffer(nbytes)


def test_the_next_tile_is_on_its_way_while_one_is_used():
    with Noting() as device:
        bus = Bus(device, CPU)
        tiles = [bus.allocate(torch.float32, (size,)) for size in (1, 2, 3)]
        for tile in tiles:
            tile.write(torch.full(tile.shape, tile.numel()))
        seen = [(tile.tolist(), len(device.copied)) for tile in bus.in_turn(tiles)]
    assert seen == [([1], 2), ([2, 2], 3), ([3, 3, 3], 3)] and not device.races


def test_offloaded_inputs_come_back_one_block_early_and_longer_ones_pin_only_the_difference(tmp_path):
    with Noting() as device:
        store = ActivationStore(Store("host", tmp_path, Bus(device, CPU)))
        for length in (10, 30, 17, 31):
            inputs = [torch.randn(length, requires_grad=True) for _ in range(3)]
            outputs = [store.around(torch.sin)(own) for own in inputs]
            device.copied.clear()
            for fetched, own, output in zip((2, 3, 3), inputs[::-1], outputs[::-1], strict=True):
                output.sum().backward()
                assert torch.equal(own.grad, own.cos()) and sum(device.copied) == fetched * own.nbytes
    assert sum(device.staged) == 3 * 31 * 4 and not device.races


@pytest.mark.gpu
@pytest.mark.parametrize("releases", [False, True])
def test_the_next_weights_optimizer_state_is_on_its_way_during_an_update(monkeypatch, releases):
    fetched, seen, fetch = [], [], Bus.fetch
    monkeypatch.setattr(Bus, "fetch", lambda bus, host: fetched.append(len(host)) or fetch(bus, host))
    per_parameter._bus_to.cache_clear()

    class Momentum(torch.optim.SGD):
        def step(self):
            seen.append(list(fetched))
            super().step()

    weights = [torch.nn.Parameter(torch.zeros(size, device="cuda")) for size in (1, 2, 3)]
    make = partial(StateOnHost, inner=partial(Momentum, lr=1, momentum=0.5))
    optimizer = GradientRelease(weights, make) if releases else make(weights)
    for _ in range(2):
        optimizer.zero_grad()
        with optimizer.around_microbatch(None, True) if releases else torch.enable_grad():
            sum(weight.sum() for weight in weights[::-1]).backward()
        optimizer.step()
    assert seen[3:] == [[1, 2], [1, 2, 3], [1, 2, 3]]
    assert torch.cat(weights).tolist() == [-2.5] * 6


@pytest.mark.gpu
def test_pinned_memory_is_what_the_swapped_values_fill_and_goes_with_the_run(train, monkeypatch):
    sizes, freed, pin, unpin = [], [], pinned.pinned_bytes, pinned._unpin
    train(device="cuda", swap=True, step_scheduler__max_steps=1)  # The trials come once.
    monkeypatch.setattr(pinned, "pinned_bytes", lambda nbytes, device: sizes.append(nbytes) or pin(nbytes, device))
    monkeypatch.setattr(pinned, "_unpin", lambda *arguments: freed.append(1) or unpin(*arguments))
    ours = train(device="cuda", precision="fp32", swap=True)
    # A weight, its gradient and two moments. Two buffers serve reads from files.
    held = 4 * sum(weight.nbytes for weight in ours.weights.values() if weight.ndim > 1)
    assert held <= sum(sizes) - 2 * 2**23 <= 1.05 * held
    count = len(sizes)
    del ours
    train(step_scheduler__max_steps=1)  # The recorder keeps the latest run.
    gc.collect()
    assert len(freed) == count


@pytest.mark.gpu
def test_a_streamed_head_rows_and_offloaded_inputs_change_no_bit_on_cuda(train, monkeypatch):
    monkeypatch.setattr(chunked_loss, "tiling_on", lambda device: chunked_loss.Tiling(96, 259 * 8, spares_reads=True))
    settings = {"device": "cuda", "kernels__deterministic": True, "clip_grad_norm__max_norm": 0.1}
    assert_identical(train(**settings, swap__offload_activations=True).weights, train(**settings).weights)
