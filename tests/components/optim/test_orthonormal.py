"""Muon, NorMuon, Dion and Dion2."""

import math

import pytest
import torch

from recipe_components.optim import Dion, Dion2, Muon, NorMuon
from tests.helpers import assert_same_run, target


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
