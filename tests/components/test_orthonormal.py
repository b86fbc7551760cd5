"""Muon, NorMuon, Dion and Dion2. OPTIMIZER_VECTORS may name another folder of reference values."""

import json
import math
import os
from pathlib import Path

import pytest
import torch

from recipe_components.optim import Dion, Dion2, Muon, NorMuon
from tests.helpers import ROOT, assert_same_run

VECTORS = Path(os.environ.get("OPTIMIZER_VECTORS", ROOT / "tests/fixtures/optimizer_vectors"))
FILES = ["muon_family_float32", "muon_family_half", "muon_polar_half", "dion", "dion_variants", "elementwise"]
CLASSES = {"muon": Muon, "normuon": NorMuon, "dion2": Dion2, "dion": Dion, "dion_reference": Dion, "dion_simple": Dion}
OUR_NAMES = {"mu": "momentum", "epsilon": "eps", "rank": "simple_rank"}
DOCUMENTS = {name: json.loads((VECTORS / f"{name}.json").read_text()) for name in FILES}
CASES = {f"{name}-{case['name']}": (own, case) for name, own in DOCUMENTS.items() for case in own["cases"]}


def target(name, **options):
    return {"_target_": f"recipe_components.optim.{name}", **options}


def optimizer_for(case, weights):
    options = {OUR_NAMES.get(key, key): "none" if item is None else item for key, item in case["hyper"].items()}
    if case["algorithm"] in CLASSES:
        return CLASSES[case["algorithm"]](list(weights.values()), **options)
    group = {"params": list(weights.values()), "is_hidden": False}
    return Muon([group], scalar_optimizer=case["algorithm"], scalar_weight_decay=options["weight_decay"], **options)


@pytest.mark.parametrize("name", CASES)
def test_reference_values(name):
    document, case = CASES[name]
    initial = {key: torch.tensor(document["init"][key]) for key in case["params"]}
    weights = {key: torch.nn.Parameter(value.clone()) for key, value in initial.items()}
    optimizer = optimizer_for(case, weights)
    for key, basis in case.get("Q", {}).items():
        (drawn,) = optimizer.first_kept(weights[key][None].shape, optimizer.param_groups[0])
        assert drawn.shape[1:] == torch.tensor(basis).shape
        optimizer.state[weights[key]]["kept"] = [torch.tensor(basis).flatten()]
    for scale, (gradients,), after in zip(document["lr_scale"], document["grads"], case["weights"], strict=True):
        for group in optimizer.param_groups:
            group["lr"] = case["hyper"]["lr"] * scale
        for key, weight in weights.items():
            weight.grad = torch.tensor(gradients[key])
        optimizer.step()
        for key, weight in weights.items():
            expected = torch.tensor(after[key])
            allowed = document["tolerance"] * (expected - initial[key]).norm() + 1e-6 * expected.norm()
            assert (weight - expected).norm() <= allowed, key


def after_steps(kind, weights, gradients, **options):
    parameters = [torch.nn.Parameter(weight.clone()) for weight in weights]
    optimizer = kind(parameters, **options)
    for scale in (1, -0.3):
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = (gradient * scale).sin()
        optimizer.step()
    return torch.stack(parameters).detach()


@pytest.mark.parametrize("kind", [Muon, NorMuon, Dion2])
def test_matrices_of_one_shape_never_mix_however_they_are_held(kind):
    weights, gradients = torch.randn(2, 3, 6, 8, generator=torch.Generator().manual_seed(0))
    alone = torch.cat([after_steps(kind, weights[[number]], gradients[[number]]) for number in range(3)])
    torch.testing.assert_close(after_steps(kind, weights, gradients), alone)
    torch.testing.assert_close(after_steps(kind, weights[None], gradients[None])[0], alone)
    flattened = after_steps(kind, weights.view(3, 6, 2, 4), gradients.view(3, 6, 2, 4), flatten=True)
    torch.testing.assert_close(flattened.flatten(2), alone)


@pytest.mark.parametrize("method", ["rcqr", "cqr"])
def test_dions_update_is_never_too_large_when_the_momentum_has_few_directions(method):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.zeros(64, 32))
    weight.grad = torch.randn(64, 2) @ torch.randn(2, 32)
    Dion([weight], lr=1, adjust_lr="none", rank_fraction=0.5, qr_method=method, cqr_warmup_steps=0).step()
    assert math.sqrt(2) - 1e-3 < weight.norm() < math.sqrt(16) + 1e-3


@pytest.mark.parametrize(
    ("architecture", "tables"),
    [("qwen3", {"embed_tokens": 1, "lm_head": 32**-0.5}), ("gpt2", {"wte": 32**-0.5, "wpe": 1})],
)
def test_only_hidden_matrices_are_orthogonalized_and_the_heads_rate_is_scaled(train, architecture, tables):
    ours = train(architecture, optimizer=target("Muon", lr=0.01, weight_decay=0), step_scheduler__max_steps=1)
    assert ours.training[0]["lr"] == 0.01
    for name, before in ours.initial.items():
        step, scale = before - ours.weights[name], tables.get(name.split(".")[-2], 1 if before.ndim == 1 else None)
        if scale:
            torch.testing.assert_close(step, 0.01 * scale * ours.gradients[0][name].sign())
        else:
            outputs, inputs = before.shape[:: -1 if architecture == "gpt2" else 1]
            assert torch.linalg.matrix_norm(step, 2) == pytest.approx(0.01 * math.sqrt(outputs / inputs), rel=0.16)


@pytest.mark.parametrize(
    "optimizer",
    [
        target("Muon", orthogonalizer="gram", precision="half"),
        target("NorMuon", scalar_optimizer="adamw"),
        target("Dion", rank_fraction=0.5, state_dtype="bf16", scalar_optimizer="adamw"),
        target("Dion2"),
    ],
    ids=lambda optimizer: optimizer["_target_"],
)
def test_each_resumes_bit_for_bit(long_run, optimizer):
    long_run(output_dir="run", optimizer=optimizer, step_scheduler__max_steps_this_run=3)
    assert_same_run(long_run(output_dir="run", optimizer=optimizer), long_run(optimizer=optimizer))
