import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from recipe_components.data.packing import best_fit
from recipe_engine import RecipeError
from tests.helpers import assert_identical, stock_loss


def room_left_by_the_textbook(lengths, capacity):
    rooms = []
    for length in sorted(lengths, reverse=True):
        fitting = [room for room in rooms if room >= length]
        if fitting:
            rooms.remove(min(fitting))
        rooms.append(min(fitting, default=capacity) - length)
    return sorted(rooms)


@pytest.mark.parametrize("seed", range(25))
def test_packs_hold_every_example_once_and_are_as_full_as_best_fit_makes_them(seed):
    chance = random.Random(seed)
    capacity = chance.randint(1, 200)
    lengths = [chance.randint(1, chance.randint(1, capacity)) for _ in range(chance.randint(1, 300))]
    packs = best_fit(lengths, capacity, seed if seed % 2 else None)
    assert sorted(index for pack in packs for index in pack) == list(range(len(lengths)))
    rooms = sorted(capacity - sum(lengths[index] for index in pack) for pack in packs)
    assert rooms == room_left_by_the_textbook(lengths, capacity) and rooms[0] >= 0


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "bloom"])
def test_a_step_over_packs_has_the_gradient_of_its_examples_taken_singly(train, saved_model, examples, architecture):
    ours = train(architecture, dataloader__pack_length=200, step_scheduler__max_steps=1)
    model = AutoModelForCausalLM.from_pretrained(saved_model(architecture))
    stock_loss(model, examples).backward()
    torch.testing.assert_close(
        ours.gradients[0], {name: value.grad for name, value in model.named_parameters()}, rtol=0, atol=1e-6
    )


def test_batch_sizes_count_packs_and_packs_can_be_capped(train, examples):
    settings = {"dataloader__pack_length": 130, "step_scheduler": {"global_batch_size": 1, "max_steps": None}}
    tokens = [line["num_tokens_per_step"] for line in train(**settings).training]
    assert len(tokens) == 4 and max(tokens) <= 130 and sum(tokens) == sum(ids.numel() for ids, _ in examples)
    assert len(train(**settings, dataloader__max_packs=2).training) == 2


def test_a_packed_run_resumes_bit_for_bit(train):
    settings = {"dataloader": {"pack_length": 130, "shuffle": True}, "step_scheduler__global_batch_size": 3}
    train(output_dir="run", step_scheduler__max_steps_this_run=1, **settings)
    assert_identical(train(output_dir="run", **settings).weights, train(**settings).weights)


@pytest.mark.parametrize("later", [{}, {"swap__memory": "100GiB"}])
def test_a_model_that_keeps_its_own_attention_is_packed_after_a_resume_and_under_a_budget(train, caplog, later):
    settings = {"dataloader__pack_length": 130, "step_scheduler__global_batch_size": 2}
    settings |= {"architecture": "llama", "objective__attention_per_example": False}
    train(output_dir="run", step_scheduler__max_steps_this_run=1, **settings | later)
    assert_identical(train(output_dir="run", **settings | later).weights, train(**settings).weights)
    assert "padded instead" not in caplog.text


def test_an_example_longer_than_a_pack_is_refused(train):
    with pytest.raises(RecipeError, match=r"pack_length is 20, but an example has \d+ tokens. Set dataset.max_length"):
        train(dataloader__pack_length=20)
