"""Full fine-tuning with weights, gradients and optimizer state in the store."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from recipe_components.lm import chunked_loss
from recipe_components.storage import tensor_files
from recipe_components.storage.tensor_files import StoredTensor
from recipe_engine import Callback, RecipeError
from recipe_engine.errors import TrainingError
from tests.helpers import about_the_cpu, assert_identical, folder_contents

USUAL = {"clip_grad_norm__max_norm": 0.5, "lr_scheduler__lr_warmup_steps": 2}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(tensor_files, "PIECE_ELEMENTS", 1024)
    monkeypatch.setattr(chunked_loss, "tiling_on", lambda device: chunked_loss.Tiling(rows=100, logits=2**20))


def assert_same_training(ours, resident):
    assert_identical(ours.gradients, resident.gradients)
    assert_identical(ours.weights, resident.weights)
    assert [line["grad_norm"] for line in ours.training] == [line["grad_norm"] for line in resident.training]


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2", "gpt2", "mixtral"])
def test_it_equals_the_resident_run_with_clipping_accumulation_and_dropout(train, saved_model, architecture):
    folder = saved_model(architecture, torch.bfloat16)
    dropout = {"attn_pdrop" if architecture == "gpt2" else "attention_dropout": 0.1}
    settings = USUAL | {"model": {"pretrained_model_name_or_path": folder, "config": dropout}}
    before, resident = folder_contents(folder), train(**settings)
    assert max(line["grad_norm"] for line in resident.training) > 0.5, "clipping must have taken effect"
    for swap in ({"prefetch": 0, "offload_activations": True}, {"store": "host", "resident": [0]}, {"prefetch": 1}):
        ours = train(**settings, swap=swap)
        assert_same_training(ours, resident)
    exported = (AutoModelForCausalLM.from_pretrained(run.folder / "model").state_dict() for run in (ours, resident))
    assert_identical(*exported)
    assert folder_contents(folder) == before


@pytest.mark.parametrize(
    "change",
    [
        {"optimizer": {"fused": False, "amsgrad": True}},
        {"optimizer": {"_target_": "torch.optim.SGD", "momentum": 0.9}},
        {"optimizer": {"_target_": "torch.optim.Adafactor"}},
        {"optimizer": {"_target_": "torch.optim.Adagrad"}},
        {"optimizer": {"_target_": "torch.optim.NAdam"}},
        {"param_groups__fast": {"patterns": ["mlp"], "lr": 0.1}},
        {"transforms__freeze__patterns": ["layers.1", "q_proj"]},
        {"precision": "bf16"},
        {"precision": "fp16"},
        {"objective__chunked_logits": False},
    ],
    ids=str,
)
def test_it_equals_the_resident_run_in_other_settings(train, change):
    assert_same_training(train(**USUAL, **change, swap__prefetch=1), train(**USUAL, **change))


@pytest.mark.gpu
@pytest.mark.parametrize("store", ["host", "disk"])
def test_it_equals_the_resident_run_on_cuda(train, store):
    settings = USUAL | {"device": "cuda", "kernels__deterministic": True}
    assert_same_training(train(**settings, swap__store=store), train(**settings))


@about_the_cpu
def test_nothing_large_stays_in_memory_and_the_writes_are_logged(train, caplog):
    caplog.set_level("INFO")
    ours = train(swap=True)
    matrices = [parameter for parameter in ours.run.model.parameters() if parameter.ndim == 2]
    assert all(isinstance(ours.run.optimizer.state[matrix]["exp_avg"], StoredTensor) for matrix in matrices)
    # The weights, two moments, and the gradient once for both micro-batches.
    assert ours.training[1]["swap/written_bytes"] == 4 * sum(matrix.nbytes for matrix in matrices)
    assert "each step writes" in caplog.text


@pytest.mark.parametrize(("first", "second"), [(True, True), (True, None), (None, True)])
def test_a_stopped_run_resumes_exactly_with_or_without_swap(train, first, second):
    settings = USUAL | {"step_scheduler": {"max_steps": 5, "ckpt_every_steps": 1}}
    stopped = train(**settings, swap=first, output_dir="run", step_scheduler__max_steps_this_run=2)
    before = folder_contents(stopped.folder / "checkpoints/step_000002")
    resumed, unbroken = train(**settings, swap=second, output_dir="run"), train(**settings)
    assert_identical(resumed.weights, unbroken.weights)
    for name in ("model", "optimizer"):
        files = (run.folder / f"checkpoints/step_000005/{name}.safetensors" for run in (resumed, unbroken))
        assert_identical(*map(load_file, files))
    assert folder_contents(stopped.folder / "checkpoints/step_000002") == before


class ChangeGradients(Callback):
    def __init__(self, in_part: bool = False):
        self.in_part = in_part

    def after_backward(self, run):
        for index, parameter in enumerate(run.model.parameters()):
            if self.in_part:
                parameter.grad[0] = 0
            elif index % 2:
                parameter.grad.clamp_(-0.01, 0.01)
            else:
                parameter.grad = parameter.grad.sign()


def test_a_callback_may_change_whole_gradients_and_is_told_when_a_change_would_be_lost(train):
    settings = USUAL | {"callbacks__change": {"_target_": ChangeGradients}}
    assert_same_training(train(**settings, swap=True), train(**settings))
    with pytest.raises(TrainingError, match="the change would be lost"):
        train(**settings, swap=True, callbacks__change__in_part=True)


class OwnOptimizer(torch.optim.SGD):
    pass


class VouchedFor(OwnOptimizer):
    updates_each_parameter_alone = True


def test_an_optimizer_that_may_need_all_weights_together_is_refused(train):
    with pytest.raises(RecipeError, match="updates_each_parameter_alone"):
        train(swap=True, optimizer={"_target_": OwnOptimizer})
    with pytest.raises(RecipeError, match="updates_each_parameter_alone"):
        train(swap=True, optimizer={"_target_": OwnOptimizer}, transforms__freeze__patterns=["layers.0"])
    vouched = {"optimizer": {"_target_": VouchedFor}}
    assert_same_training(train(swap=True, **vouched), train(**vouched))


@about_the_cpu
@pytest.mark.parametrize(("free", "purpose"), [(1000, "the weights"), (350_000, "the optimizer's state")])
def test_too_little_disk_is_refused_before_training(train, monkeypatch, free, purpose):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=free))
    with pytest.raises(RecipeError, match=f"swap.working_dir .* needs .* {purpose}"):
        train(swap=True, output_dir="run")
    assert not Path("run/training.jsonl").exists()


class FillDisk(Callback):
    def before_step(self, run):
        if run.step == 3:
            FillDisk.patch.setattr(os, "pwrite", self.full)

    @staticmethod
    def full(*args):
        raise OSError(28, "No space left on device")


@about_the_cpu
def test_a_full_disk_ends_the_step_and_the_run_resumes_from_its_checkpoint(train, monkeypatch):
    settings = {"swap": True, "output_dir": "run", "step_scheduler__ckpt_every_steps": 1}
    with monkeypatch.context() as FillDisk.patch, pytest.raises(TrainingError, match="No space left on device"):
        train(**settings, callbacks__fill={"_target_": FillDisk})
    assert not Path("run/model").exists()
    assert_identical(train(**settings).weights, train().weights)
