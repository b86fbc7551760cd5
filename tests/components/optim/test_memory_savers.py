"""Optimizers that save memory: ours, the wrappers, and those of other libraries."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from recipe_components.optim import Automagic, GenericOptim, KahanSummation, StateOnHost
from recipe_engine import RecipeError, load_recipe
from recipe_engine.errors import TrainingError
from tests.helpers import assert_identical, assert_same_run, later, stock_loss, target

ADAMW = later("torch.optim.AdamW", lr=1e-2)
EIGHT_BIT = later("bitsandbytes.optim.AdamW8bit", lr=1e-2, min_8bit_size=512)
RELEASE = target("GradientRelease", inner=ADAMW)
SUBSPACE = {"momentum_type": "sm", "second_moment_type": "sn", "rank": 4, "update_proj_gap": 4}
BF16 = {"precision": "bf16"}
RESUMED = {
    "8_bit": (EIGHT_BIT | {"_partial_": False}, {}),
    "kahan_8_bit": (target("KahanSummation", inner=EIGHT_BIT), BF16),
    "optimi_kahan": (target("optimi.AdamW", lr=1e-2, kahan_sum=True), BF16),
    "stable": (target("optimi.StableAdamW", lr=1e-2), {}),
    "prodigy": (target("pytorch_optimizer.Prodigy", lr=1, d0=1e-3), {}),
    "schedule_free": (target("pytorch_optimizer.ScheduleFreeAdamW", lr=1e-2), {}),
    "automagic": (target("Automagic", lr=1e-3, lr_bump=1e-4), BF16),
    "subspace": (target("GenericOptim", automagic=True, lr_bump=1e-4, **SUBSPACE), {}),
    "random_subspace": (target("GenericOptim", proj_type="uniform", **SUBSPACE), {}),
    "kahan_adagrad": (target("KahanSummation", inner=later("torch.optim.Adagrad")), BF16),
    "with_a_type_in_its_state": (target("pytorch_optimizer.ROSE", lr=1e-2), {}),
    "host": (target("StateOnHost", inner=later("Muon")), {}),
    "all_three": (
        target("GradientRelease", inner=later("StateOnHost", inner=later("KahanSummation", inner=EIGHT_BIT))),
        BF16,
    ),
}


def using(optimizer):
    return {"optimizer__lr": None, "optimizer": optimizer}


@pytest.mark.parametrize("name", RESUMED)
def test_each_resumes_bit_for_bit(long_run, name):
    optimizer, options = RESUMED[name]
    long_run(output_dir="run", step_scheduler__max_steps_this_run=3, **using(optimizer), **options)
    resumed, unbroken = (long_run(output_dir=place, **using(optimizer), **options) for place in ("run", "unbroken"))
    assert_same_run(resumed, unbroken)
    assert {weight.dtype for weight in resumed.weights.values()} == {torch.bfloat16 if options else torch.float32}
    assert not any(
        torch.equal(unbroken.initial[key], weight) for key, weight in unbroken.weights.items() if "proj" in key
    )


@pytest.mark.parametrize("name", ["GradientRelease", "StateOnHost", "KahanSummation"])
@pytest.mark.parametrize("more", [{}, {"peft": True, "swap": {"memory": "1TiB"}, "activation_checkpointing": True}])
def test_a_wrapper_leaves_a_step_of_one_micro_batch_as_it_is(train, name, more):
    common = {"step_scheduler__local_batch_size": 4, "lr_scheduler": {"lr_warmup_steps": 2}, **more}
    wrapped, plain = train(**using(target(name, inner=ADAMW)), **common), train(**common)
    assert_identical(wrapped.weights, plain.weights)
    for key in ("lr", "grad_norm"):
        assert [line[key] for line in wrapped.training] == pytest.approx([line[key] for line in plain.training])
    assert any(wrapped.gradients) == (name != "GradientRelease")


def test_release_steps_each_micro_batch_with_the_roots_of_the_betas(train, saved_model, examples):
    inner = later("torch.optim.AdamW", lr=1e-2, betas=[0.81, 0.9025], eps=1e-3, weight_decay=0)
    ours = train(**using(target("GradientRelease", inner=inner)), step_scheduler__max_steps=1)
    model = AutoModelForCausalLM.from_pretrained(saved_model())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, (0.9, 0.95), 1e-3, 0)
    counts = [int((labels != -100).sum()) for _, labels in examples[:4]]
    for part in (slice(2), slice(2, 4)):
        (stock_loss(model, examples[part]) * sum(counts[part]) / sum(counts)).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(ours.weights, dict(model.named_parameters()))


@pytest.mark.gpu
def test_on_a_gpu_release_keeps_what_is_not_finite_from_the_weights_and_the_state(train):
    def after(steps):
        scripted = {"_target_": "tests.parts.Scripted", "spoilt": [2]}
        settings = {"device": "cuda", "kernels__deterministic": True, "step_scheduler__max_steps_this_run": steps}
        return train(**using(RELEASE), **settings, objective=scripted)

    assert_identical(after(2).weights, after(1).weights)
    assert (ours := after(3)).summary["skipped_steps"] == 1 and all(
        own.isfinite().all() for own in ours.weights.values()
    )


def test_release_keeps_what_is_not_finite_from_the_weights_and_never_takes_a_step_twice(train):
    scripted = {"_target_": "tests.parts.Scripted"}
    ours = train(**using(RELEASE), objective=scripted | {"spoilt": [1]}, step_scheduler__max_steps_this_run=1)
    assert_identical(ours.weights, ours.initial)
    assert ours.summary["skipped_steps"] == 1
    with pytest.raises(TrainingError, match="cannot be taken again"):
        train(**using(RELEASE), objective=scripted | {"most_tokens": 100})


@pytest.mark.parametrize(
    "make",
    [
        partial(KahanSummation, inner=partial(torch.optim.AdamW, lr=1e-4, weight_decay=2)),
        partial(GenericOptim, lr=1e-4, weight_decay=2),
        partial(Automagic, lr=1e-4, max_lr=1e-4, weight_decay=2),
    ],
    ids=["wrapper", "generic", "automagic"],
)
def test_steps_and_decay_too_small_for_bf16_add_up_as_in_fp32(make):
    def moved(dtype, maker):
        weight = torch.nn.Parameter(torch.ones(8, dtype=dtype))
        optimizer = maker([weight])
        for _ in range(300):
            weight.grad = torch.ones_like(weight)
            optimizer.step()
        return 1 - weight.detach().float()

    assert not moved(torch.bfloat16, partial(torch.optim.AdamW, lr=1e-4, weight_decay=2)).any()
    assert moved(torch.float32, make).min() > 0.08
    torch.testing.assert_close(moved(torch.bfloat16, make), moved(torch.float32, make), rtol=0, atol=2**-8)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [(target("Automagic", lr=1e-3), BF16), (target("GenericOptim", **SUBSPACE | {"update_proj_gap": 2}), {})],
    ids=["automagic", "generic"],
)
def test_ours_train_swapped_weights_bit_for_bit(train, optimizer, options):
    train(optimizer=optimizer, swap=True, output_dir="run", step_scheduler__max_steps_this_run=1, **options)
    swapped = train(optimizer=optimizer, swap=True, output_dir="run", **options)
    assert_identical(swapped.weights, train(optimizer=optimizer, **options).weights)


@pytest.mark.parametrize(
    ("make", "most"),
    [(Automagic, 1.1), (partial(GenericOptim, **SUBSPACE), 0.2), (GenericOptim, 8)],
    ids=["automagic", "subspace", "in_full"],
)
def test_bytes_of_state_for_each_weight(make, most):
    weight = torch.nn.Parameter(torch.ones(256, 192))
    weight.grad, optimizer = torch.randn(256, 192), make([weight])
    optimizer.step()
    held = sum(item.nbytes for item in optimizer.state[weight].values() if isinstance(item, torch.Tensor))
    assert most / 2 < held / weight.numel() <= most


@pytest.mark.parametrize("options", [{"second_moment_type": "factored"}, {"betas": (0.9, 1.0)}, SUBSPACE])
def test_generic_survives_a_zero_gradient_and_then_moves(options):
    weight = torch.nn.Parameter(torch.zeros(6, 5))
    optimizer = GenericOptim([weight], **options)
    for gradient in (torch.zeros(6, 5), torch.ones(6, 5)):
        weight.grad = gradient
        optimizer.step()
    assert (weight < 0).all()


def test_an_adaptive_optimizers_own_rate_is_logged(train):
    prodigy = train(optimizer=target("pytorch_optimizer.Prodigy", lr=2, d0=1e-5), step_scheduler__max_steps=6)
    rates = [line["optimizer/effective_lr"] for line in prodigy.training]
    assert rates[0] == 2e-5 and rates[-1] > rates[0]
    inner = later("Automagic", lr=1e-4, lr_bump=1e-5)
    ours = train(**using(target("StateOnHost", inner=inner)), step_scheduler__max_steps=1)
    rising = torch.cat([gradient.flatten() <= 0 for gradient in ours.gradients[0].values()]).float().mean()
    assert ours.training[0]["optimizer/effective_lr"] == pytest.approx(9e-5 + 2e-5 * float(rising), rel=1e-4)
    assert "optimizer/effective_lr" not in train(optimizer=target("torch.optim.Adafactor")).training[0]


def test_a_state_that_cannot_be_saved_is_refused_after_the_first_step(train):
    with pytest.raises(TrainingError, match="GaLoreProjector"):
        train(
            optimizer=target("pytorch_optimizer.Conda"), callbacks__raise={"_target_": "tests.parts.Raise", "step": 2}
        )


def test_a_schedule_free_run_ends_with_the_averaged_weights(train, saved_model, examples):
    from pytorch_optimizer import ScheduleFreeSGD

    ours = train(optimizer=target("pytorch_optimizer.ScheduleFreeSGD", lr=0.1))
    model = AutoModelForCausalLM.from_pretrained(saved_model())
    optimizer = ScheduleFreeSGD(model.parameters(), lr=0.1)
    optimizer.train()
    for batch in (examples[:4], examples[4:], examples[:4]):
        stock_loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.eval()
    torch.testing.assert_close(load_file(ours.folder / "model/model.safetensors"), dict(model.named_parameters()))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_between_updates_the_state_is_on_the_host(device, monkeypatch):
    """The meta device stands in for a GPU: it too refuses to compute with a tensor that is on the host."""
    if device == "meta":
        monkeypatch.setattr(torch.Tensor, "copy_", lambda tensor, source: tensor)
    weights = [torch.nn.Parameter(torch.ones(4, 4, device=device)) for _ in range(2)]
    ours, plain = StateOnHost(weights[:1], torch.optim.AdamW), torch.optim.AdamW(weights[1:])
    for _ in range(2):
        for weight, optimizer in zip(weights, (ours, plain), strict=True):
            weight.grad = torch.ones_like(weight)
            optimizer.step()
        ours.load_state_dict(ours.state_dict())
        state = [item for item in tree_leaves(ours.state_dict()["state"]) if isinstance(item, torch.Tensor)]
        assert len(state) == 3 and all(item.is_cpu for item in state)
    assert device == "meta" or torch.equal(*weights)


@pytest.mark.parametrize(
    ("optimizer", "more", "message"),
    [
        (RELEASE, {"clip_grad_norm": True}, "cannot be clipped"),
        (RELEASE, {"precision": "fp16"}, "overflow in fp16"),
        (RELEASE, {"distributed.dp_replicate_size": 2}, "on one rank"),
        (target("StateOnHost", inner=ADAMW), {"distributed.dp_shard_size": 2}, "whole weights"),
        (target("StateOnHost", inner=target("torch.optim.AdamW")), {}, "inner is built later"),
        (target("StateOnHost", inner=later("GradientRelease", inner=ADAMW)), {}, "outermost"),
        (target("StateOnHost", inner=later("KahanSummation", inner=later("DeMo"))), {}, "inner.inner exchanges"),
        (target("StateOnHost", inner=later("pytorch_optimizer.ScheduleFreeSGD")), {}, "is schedule-free"),
        (target("bitsandbytes.optim.AdamW8bit"), {"distributed.dp_shard_size": 2}, "need all weights whole"),
        (target("pytorch_optimizer.Prodigy"), {"distributed.pp_size": 2}, "need all weights whole"),
        (target("pytorch_optimizer.ScheduleFreeSGD"), {"distributed.tp_size": 2}, "needs whole weights"),
    ],
)
def test_check_refuses_what_cannot_work(recipe, optimizer, more, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(recipe, {"optimizer.lr": None, "optimizer": optimizer, **more})
