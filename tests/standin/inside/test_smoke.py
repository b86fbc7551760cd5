"""The smoke recipes on each stand-in, against the same recipes on the CPU."""

import pytest
import torch

import recipe_engine
from tests import standin
from tests.helpers import assert_same_gradients
from tests.standin.runs import SMOKE, assert_few_waits, only_on, smoke

pytestmark = pytest.mark.standin
DEVICE = standin.KINDS[standin.active].device
REFUSED_ON_MPS = {"fp8"}
OVERRIDES = {
    # A run's last step also draws images.
    "diffusion_lora": {"step_scheduler__max_steps": 4, "step_scheduler__max_steps_this_run": 2},
    # The third step is the first that is quantized, or that ends a round.
    "qat": {"step_scheduler__max_steps": 3},
    "sparseloco": {"step_scheduler__max_steps": 3},
    # By default a GPU orthogonalizes in 16 bits.
    "orthonormal": {"optimizer__precision": "float32"},
}
# In these, a difference in the last bit can send a value to another of a few levels.
ROUNDING = {"fp8", "qat"}


def assert_same_training(ours, expected, tolerance):
    moves = [
        torch.cat([(run.weights[key] - item).flatten() for key, item in run.initial.items()])
        for run in (ours, expected)
    ]
    assert (moves[0] - moves[1]).norm() < tolerance * moves[1].norm()
    losses = [[line["loss"] for line in run.training] for run in (ours, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=tolerance / 10)


@only_on("cuda", "mps")
@pytest.mark.parametrize("name", SMOKE)
def test_a_smoke_recipe_trains_as_on_the_cpu_or_is_refused(name, cli, tmp_path):
    checked = cli("check", f"smoke/{name}")
    if DEVICE == "mps" and name in REFUSED_ON_MPS:
        assert checked.status == 2 and "cannot run on mps" in checked.err
        return
    assert checked.status == 0
    precision = recipe_engine.load_recipe(f"smoke/{name}").precision.replace("auto", "fp32")
    settings = {"precision": precision} | OVERRIDES.get(name, {})
    ours = smoke(name, tmp_path / "ours", **settings)
    assert ours.run.mesh.device.type == DEVICE
    silent = {f"loggers.{tracker}": None for tracker in ("mlflow", "wandb", "tensorboard")}
    expected = smoke(name, tmp_path / "cpu", device="cpu", **settings, **silent)
    assert_same_training(ours, expected, 0.1 if precision != "fp32" else 0.02 if name in ROUNDING else 2e-4)
    if precision == "fp32":
        assert_same_gradients(ours.gradients[0], expected.gradients[0])
    if DEVICE == "cuda":
        assert_few_waits(ours)


@pytest.mark.parametrize("name", ["packed", "full_swap", "vision"])
def test_in_the_precision_that_the_device_chooses_the_gradients_are_near_the_cpus(name, tmp_path):
    ours = smoke(name, tmp_path / "ours", **OVERRIDES.get(name, {}))
    assert ours.run.mesh.precision == ("fp16" if standin.active == "cuda-no-bf16" else "bf16")
    expected = smoke(name, tmp_path / "cpu", device="cpu", step_scheduler__max_steps=1, **OVERRIDES.get(name, {}))
    gradients = [torch.cat([item.flatten() for item in run.gradients[0].values()]) for run in (ours, expected)]
    assert (gradients[0] - gradients[1]).norm() < 0.03 * gradients[1].norm()
    if DEVICE == "cuda":
        assert_few_waits(ours)
