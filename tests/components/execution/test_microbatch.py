"""An objective of a user's own that hands the model a packed row as it is, and takes plain logits."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.helpers import gradients_of, stock_loss
from tests.parts import TakesLogits

ONE_STEP = {"max_steps": 1, "global_batch_size": 7, "local_batch_size": 4}


@pytest.mark.parametrize(
    ("architecture", "way"),
    [
        ("llama", "without the last token"),
        ("llama", "with a mask of ones"),
        ("llama", "with positions and a cache"),
        ("llama", "with positions and no cache"),
        ("llama", "with logits to keep"),
        ("llama", "with the model's own loss"),
        *((architecture, "whole") for architecture in ("llama", "gpt2", "lfm2")),
    ],
)
def test_its_examples_cannot_see_each_other(train, saved_model, examples, architecture, way):
    ours = train(architecture, objective={"_target_": TakesLogits, "way": way}, step_scheduler=ONE_STEP)
    stock = AutoModelForCausalLM.from_pretrained(saved_model(architecture))
    stock_loss(stock, examples).backward()
    torch.testing.assert_close(ours.gradients[0], gradients_of(stock), rtol=1e-4, atol=2e-6)
