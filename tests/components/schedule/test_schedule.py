import math

import pytest
import torch
import transformers

from recipe_components.data import PackedLoader
from recipe_components.schedule import LRSchedule, StepScheduler
from recipe_engine import RecipeError, load_recipe
from recipe_engine.mesh import choose_mesh
from tests.parts import Rows

ALONE = choose_mesh("cpu", "fp32")


def steps_of(rows, shuffle=False, workers=0, noise=False, **options):
    """The examples of each step."""
    dataset = Rows([[row] for row in range(rows)], noise)
    loader = PackedLoader(dataset, 0, True, shuffle, workers, collate_fn=list)
    steps = StepScheduler(loader, ALONE, **options).steps(loader)
    return [[example["input_ids"] for batch in batches for example in batch] for batches in steps]


@pytest.mark.parametrize(
    ("rows", "limits", "sizes"),
    [
        (3, {}, [3]),
        (7, {}, [4, 3]),
        (8, {"num_epochs": 2}, [4, 4, 4, 4]),
        (7, {"max_steps": 5}, [4, 3, 4, 3, 4]),
        (7, {"max_steps": 5, "num_epochs": 2}, [4, 3, 4, 3]),
        (7, {"max_steps": 3, "num_epochs": 2}, [4, 3, 4]),
        (7, {"max_steps": 5, "max_steps_this_run": 2}, [4, 3]),
    ],
)
def test_the_run_has_the_steps_that_its_limits_allow(rows, limits, sizes):
    assert [len(step) for step in steps_of(rows, global_batch_size=4, local_batch_size=3, **limits)] == sizes


def test_each_epoch_has_every_example_once_in_an_order_of_its_own():
    first, second = steps_of(20, shuffle=True, global_batch_size=20, num_epochs=2)
    assert sorted(first) == sorted(second) == [[row] for row in range(20)]
    assert first != second and first != sorted(first)


def test_a_steps_examples_and_their_noise_do_not_depend_on_micro_batches_or_workers():
    common = {"shuffle": True, "noise": True, "global_batch_size": 4, "num_epochs": 2}
    steps = steps_of(9, local_batch_size=1, **common)
    assert steps == steps_of(9, local_batch_size=3, workers=2, **common)
    assert len({tuple(example) for step in steps for example in step}) > 9


def test_what_is_due_follows_the_intervals_the_end_and_requests():
    loader = PackedLoader(Rows([[1]]), 0, True)
    scheduler = StepScheduler(loader, ALONE, max_steps=5, val_every_steps=2, ckpt_every_steps=4)
    due = [list(scheduler.due())]
    for _ in scheduler.steps(loader):
        if scheduler.step == 1:
            scheduler.request("save")
        due.append(list(scheduler.due()))
    everything = ["log", "validate", "save"]
    assert due == [["validate"], ["log", "save"], ["log", "validate"], ["log"], everything, everything]


def rates(make, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    scheduler, used = make(optimizer), []
    for _ in range(steps):
        used.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return used


@pytest.mark.parametrize("style", ["linear", "cosine"])
def test_a_decay_follows_that_of_transformers(style):
    ours = rates(lambda optimizer: LRSchedule(optimizer, 12, style, lr_warmup_ratio=0.3), 12)
    theirs = rates(lambda optimizer: transformers.get_scheduler(style, optimizer, 4, 12), 12)
    assert ours == pytest.approx([0.5, 1.0, 1.5, 2.0, *theirs[4:]])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"lr_decay_style": "constant", "lr_warmup_steps": 2, "init_lr": 1.0}, [1.5, 2, 2, 2, 2, 2]),
        ({"lr_decay_style": "linear", "lr_decay_steps": 4, "min_lr": 1.0}, [2, 1.75, 1.5, 1.25, 1, 1]),
        ({"lr_decay_style": "wsd", "lr_warmup_steps": 1, "wsd_decay_steps": 4}, [2, 2, 2, 1.5, 1, 0.5]),
        ({"lr_decay_style": "wsd", "wsd_decay_steps": 3, "lr_wsd_decay_style": "cosine"}, [2, 2, 2, 2, 1.5, 0.5]),
        ({"lr_decay_style": "inverse-square-root"}, [2 / math.sqrt(step) for step in range(1, 7)]),
        (
            {"lr_decay_style": "inverse-square-root", "lr_warmup_steps": 4, "min_lr": 1.7},
            [0.5, 1, 1.5, 2, 3.2**0.5, 1.7],
        ),
    ],
)
def test_a_schedule_gives_the_rates_worked_out_on_paper(options, expected):
    assert rates(lambda optimizer: LRSchedule(optimizer, 6, **options), 6) == pytest.approx(expected)


def test_a_warmup_longer_than_the_run_is_a_warning(train, caplog):
    assert [line["lr"] for line in train(lr_scheduler__lr_warmup_steps=10).training] == pytest.approx(
        [1e-3, 2e-3, 3e-3]
    )
    assert "longer than the run" in caplog.text


def test_any_torch_scheduler_works_by_path_and_nested(train):
    stages = [
        {"_target_": "torch.optim.lr_scheduler.ConstantLR", "factor": 0.1},
        {"_target_": "torch.optim.lr_scheduler.ExponentialLR", "gamma": 0.5},
    ]
    ours = train(
        lr_scheduler={"_target_": "torch.optim.lr_scheduler.SequentialLR", "schedulers": stages, "milestones": [1]}
    )
    assert [line["lr"] for line in ours.training] == pytest.approx([1e-3, 1e-2, 5e-3])


def test_a_scheduler_that_needs_a_metric_is_refused(train):
    with pytest.raises(RecipeError, match="must step with no argument"):
        train(lr_scheduler={"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau"})


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"lr_scheduler": {"lr_warmup_steps": 1, "lr_warmup_ratio": 0.1}}, "are both set"),
        ({"lr_scheduler.wsd_decay_steps": 3}, "has no effect when lr_decay_style is cosine"),
        ({"step_scheduler.val_batch_size": {"validation": 2}}, "Did you mean validation_dataset"),
    ],
)
def test_an_option_that_could_have_no_effect_is_refused(overrides, cause):
    with pytest.raises(RecipeError, match=cause):
        load_recipe("smoke/full", overrides)


def test_each_batch_gets_its_updates_in_a_row_and_an_epoch_ends_with_the_last(train):
    steps = {"max_steps": None, "num_epochs": 2, "updates_per_batch": 2, "ckpt_every_epochs": 1}
    run, once = train(step_scheduler=steps), train()
    first, second = (step["num_label_tokens"] for step in once.training[:2])
    assert [step["num_label_tokens"] for step in run.training] == [first, first, second, second] * 2
    assert [step["epoch"] for step in run.training] == [1] * 4 + [2] * 4
    assert sorted(path.name for path in run.folder.glob("checkpoints/step_*")) == ["step_000004", "step_000008"]
