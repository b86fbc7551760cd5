"""Steps that are not finite, and memory that runs out."""

import json
from pathlib import Path

import pytest
import torch

from recipe_engine import Callback
from recipe_engine.errors import TrainingError
from tests.helpers import assert_identical, kept_steps
from tests.parts import Recorder


def scripted(**options):
    return {"_target_": "tests.parts.Scripted", **options}


@pytest.mark.parametrize("spoiler", ["loss", "gradient"])
@pytest.mark.parametrize("settings", [{}, {"swap": True, "clip_grad_norm": True}, {"precision": "fp16", "peft": True}])
def test_a_step_that_is_not_finite_is_skipped_and_counted(train, spoiler, settings):
    ours = train(objective=scripted(spoilt=[3], spoiler=spoiler), **settings)
    two_steps = train(step_scheduler__max_steps=2, **settings)
    assert_identical(ours.weights, two_steps.weights)
    assert (ours.summary["status"], ours.summary["skipped_steps"]) == ("finished", 1)
    assert ours.training[2]["grad_norm"] is None and ours.training[2]["non_finite/skipped_steps"] == 1
    assert ours.run.executor.state_dict().get("value") == two_steps.run.executor.state_dict().get("value")


def test_several_such_steps_in_a_row_end_the_run_even_across_a_resume(train):
    settings = {
        "output_dir": "run",
        "objective": scripted(spoilt=[1, 2, 4, 5, 6]),
        "non_finite__max_in_a_row": 3,
        "step_scheduler__max_steps": 9,
    }
    train(step_scheduler__max_steps_this_run=5, **settings)
    with pytest.raises(TrainingError, match=r"Step 6 has a loss of nan .* 3 in a row"):
        train(**settings)
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["status"], summary["skipped_steps"], kept_steps("run")) == ("failed", 5, [5])


class Averaging(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(259, 259)
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, input_ids):
        self.passes += 1
        return self.embedding(input_ids)


def test_a_skipped_or_repeated_pass_leaves_no_trace_in_the_models_buffers(train):
    ours = train(model={"_target_": Averaging}, objective=scripted(spoilt=[2], most_tokens=80))
    assert ours.run.model.passes == 8, "two steps of four single examples"


class Overflow(Callback):
    def after_step(self, run):
        if run.step == 2:
            next(run.model.parameters()).data[0, 0] = torch.inf


def test_a_weight_that_is_not_finite_never_reaches_a_checkpoint(train):
    with pytest.raises(TrainingError, match=r"step_000002 is not saved: \S+ is not finite"):
        train(output_dir="run", callbacks__overflow={"_target_": Overflow}, step_scheduler__ckpt_every_steps=1)
    assert kept_steps("run") == [1] and not Path("run/model").exists()


@pytest.mark.parametrize(
    "settings", [{}, {"swap__offload_activations": True}, {"dataloader__collate_fn": "tests.parts.pad_batch"}]
)
def test_a_step_that_runs_out_of_memory_is_taken_again_in_smaller_micro_batches(long_run, caplog, settings):
    ours = long_run(objective=scripted(most_tokens=80), step_scheduler__local_batch_size=4, **settings)
    assert caplog.text.count("Memory ran out") == 1
    single = long_run(step_scheduler__local_batch_size=1, **settings)
    if "dataloader__collate_fn" not in settings:  # Padding stays, and moves dropout's draws.
        assert_identical(ours.weights, single.weights)
    assert ours.validation[0]["val_loss"] == pytest.approx(single.validation[0]["val_loss"], rel=1e-6)
    assert [line["num_label_tokens"] for line in ours.training] == [
        line["num_label_tokens"] for line in single.training
    ]


def test_an_example_that_does_not_fit_alone_ends_the_run_with_the_settings_that_need_less(cli, recipe):
    result = cli(recipe, "objective={_target_: tests.parts.Scripted, most_tokens: 10}")
    assert result.status == 1 and "Traceback" not in result.err
    assert all(part in result.err for part in ("Memory ran out", "--swap.memory", "--activation_checkpointing true"))


def test_memory_that_runs_out_after_the_backward_pass_is_not_retried(train, monkeypatch):
    monkeypatch.setattr(Recorder, "after_backward", lambda self, run: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(TrainingError, match="Memory ran out"):
        train()
