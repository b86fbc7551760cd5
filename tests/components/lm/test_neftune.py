"""NEFTune's noise, read off the embeddings and then given to the stock model by hand."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from recipe_components.lm import GenerationSettings
from recipe_engine import Callback, RecipeError
from tests.helpers import assert_identical, assert_same_run, gradients_of
from tests.parts import pad_batch

NOISED = {"transforms__neftune": {"_target_": "recipe_components.adapters.NEFTune", "alpha": 5}}
STILL = {"optimizer__lr": 0.0}


class ReadsNoise(Callback):
    def on_start(self, run):
        noises = run.noises = []

        def read(layer, args, output):
            noises.append((output - layer.weight[args[0]]).detach()[0].cpu())

        run.model.get_input_embeddings().register_forward_hook(read)


@pytest.fixture
def noises(train):
    """The noise of each example of each step, from a run that takes them one by one and leaves out no token."""

    def read(steps=1, **overrides):
        one_by_one = {"max_steps": steps, "global_batch_size": 7, "local_batch_size": 1}
        settings = {"step_scheduler": one_by_one, "dataloader__collate_fn": {"_target_": padding}}
        return train(**NOISED, **STILL, **settings, callbacks__read={"_target_": ReadsNoise}, **overrides).run.noises

    return read


def padding():
    return pad_batch


def test_the_noise_is_uniform_within_each_examples_own_bound_and_new_for_each_step_and_seed(noises, examples):
    drawn = noises(steps=2)
    scaled = [own * math.sqrt(ids.numel() * 32) / 5 for own, (ids, _) in zip(drawn, examples * 2, strict=True)]
    assert all(0.99 < own.abs().max() < 1.0001 for own in scaled)
    values = torch.cat(scaled).flatten().sort().values
    assert (values - torch.linspace(-1, 1, len(values))).abs().max() < 0.03
    starts = torch.stack([own[:40].flatten() for own in (*scaled, noises(seed=1)[0])])
    assert (starts.corrcoef() - torch.eye(15)).abs().max() < 0.15


def test_every_arrangement_gives_the_gradients_of_the_stock_model_with_that_noise(train, noises, saved_model, examples):
    stock = AutoModelForCausalLM.from_pretrained(saved_model())
    counts = [int((labels != -100).sum()) for _, labels in examples]
    for (input_ids, labels), noise, count in zip(examples, noises(), counts, strict=True):
        loss = stock(inputs_embeds=stock.get_input_embeddings()(input_ids) + noise, labels=labels).loss
        (loss * count / sum(counts)).backward()
    for settings in (
        {},
        {"swap": True, "activation_checkpointing": True, "dataloader__shuffle": True},
        {"objective__attention_per_example": False},
        {"dataloader__collate_fn": {"_target_": padding}},
        {"dataloader__pack_length": 200},
    ):
        steps = {"max_steps": 1, "global_batch_size": 7, "local_batch_size": 4}
        ours = train(**NOISED, **settings, step_scheduler=steps)
        torch.testing.assert_close(ours.gradients[0], gradients_of(stock), rtol=1e-4, atol=2e-6)


def test_a_resumed_run_is_the_unbroken_one(long_run):
    with pytest.raises(ZeroDivisionError):
        long_run(**NOISED, output_dir="broken", callbacks__raise__step=4)
    assert_same_run(long_run(**NOISED, output_dir="broken"), long_run(**NOISED))


def test_only_training_has_noise(train, recipe):
    settings = STILL | {"validation_dataset__path": recipe.with_name("rows.jsonl"), "step_scheduler__max_steps": 1}
    ours, plain = train(**NOISED, **settings, callbacks__read={"_target_": ReadsNoise}), train(**settings)
    assert ours.training[0]["loss"] != pytest.approx(plain.training[0]["loss"], rel=1e-5)
    assert ours.validation[-1]["val_loss"] == plain.validation[-1]["val_loss"]
    ours.run.noises.clear()
    ours.run.objective.lm.generate([[5, 6, 7]], GenerationSettings(2))
    assert ours.run.noises and not any(own.any() for own in ours.run.noises)
    assert_identical(
        *(AutoModelForCausalLM.from_pretrained(run.folder / "model").state_dict() for run in (ours, plain))
    )


def test_an_objective_that_would_get_no_noise_is_refused(train):
    with pytest.raises(RecipeError, match=r"NEFTune would add no noise .* under TakesLogits"):
        train(**NOISED, objective={"_target_": "tests.parts.TakesLogits"})
