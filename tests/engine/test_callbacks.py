"""The order of hooks, and metrics that a callback adds to a validation."""

import pytest
import torch

from recipe_engine import Callback, Stage, Transform
from tests.helpers import kept_steps


class Scores(Callback):
    def measure_validation(self, run, split):
        return {"val_score": [0.1, 0.5, 0.9, 0.2, 0.3, 1.0, 1.0][run.step], "val_name": split}


def test_a_callbacks_validation_metric_is_logged_picks_the_best_step_and_stops_the_run(long_run):
    ours = long_run(
        step_scheduler={"max_steps": 6, "val_every_steps": 1},
        checkpoint={"keep_best": 1, "keep_last": 1, "best_metric": "val_score", "best_mode": "max"},
        callbacks__early_stopping={"metric": "val_score", "mode": "max", "patience": 2},
        callbacks__scores={"_target_": Scores},
    )
    assert [line["val_score"] for line in ours.validation] == [0.1, 0.5, 0.9, 0.2, 0.3]
    assert ours.validation[0]["val_name"] == "validation"
    assert ours.summary["reason"] == "val_score has not improved in 2 validations"
    assert ours.summary["best_checkpoint"] == "checkpoints/step_000002" and kept_steps(ours.folder) == [2, 4]


class Multiplies(Transform, Callback):
    stage = Stage.ADAPT

    def apply(self, model):
        return model

    def after_backward(self, run):
        for parameter in run.model.parameters():
            parameter.grad *= torch.inf if run.step == 2 else 100


def test_gradients_are_changed_then_measured_and_clipped_then_seen_and_only_then_dropped(train):
    usual, ours = train(), train(transforms__own={"_target_": Multiplies}, clip_grad_norm={"max_norm": 0.5})
    assert ours.training[0]["grad_norm"] == pytest.approx(100 * usual.training[0]["grad_norm"])
    assert float(torch.nn.utils.get_total_norm(ours.gradients[0].values())) == pytest.approx(0.5)
    assert ours.gradients[1] and ours.summary["skipped_steps"] == 1
    assert all(weight.isfinite().all() for weight in ours.weights.values())
