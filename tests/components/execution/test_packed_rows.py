"""An objective of a user's own that hands the model a packed row as it is, and takes plain logits."""

from dataclasses import dataclass

import pytest
import torch
from transformers import AutoModelForCausalLM

from recipe_components.lm import packed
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
        ("bloom", "with positions and no cache"),
        ("llama", "with positions, no cache and a mask of ones"),
        ("llama", "with a full mask"),
        ("qwen2", "with a full mask by kind of layer"),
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


@dataclass
class Output:
    logits: torch.Tensor
    flat: torch.Tensor
    loss: None = None


class Bigram(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(259, 259)

    def forward(self, input_ids, lengths=None):
        assert lengths is None or input_ids.shape == (1, sum(lengths))
        return Output(self.table(input_ids), input_ids.flatten())


class ReadsFlat(TakesLogits):
    def prepare(self, batch):
        inputs, labels = super().prepare(batch | {"example_lengths": batch["example_lengths"].tolist()})
        return inputs, (labels, batch["input_ids"][0])

    def loss(self, output, target):
        assert torch.equal(output.flat, target[1])
        return super().loss(output, target[0])


class GivesLengths(TakesLogits):
    def prepare(self, batch):
        inputs, labels = super().prepare(batch)
        return inputs | {"lengths": batch["example_lengths"]}, labels


class SaysSo(GivesLengths):
    keeps_examples_apart = True


def with_lengths_as_a_tensor(examples):
    batch = packed(examples)
    return batch | {"example_lengths": torch.tensor(batch["example_lengths"])}


@pytest.fixture
def bigram(train):
    model = {"_target_": Bigram, "pretrained_model_name_or_path": None}
    return lambda objective, **more: train(model=model, objective={"_target_": objective}, **more)


def test_any_kind_of_output_comes_back_as_the_packed_row(bigram):
    ours = bigram(ReadsFlat, dataloader__collate_fn=with_lengths_as_a_tensor)
    torch.testing.assert_close(ours.gradients, bigram(TakesLogits, step_scheduler__local_batch_size=1).gradients)


@pytest.mark.parametrize(("objective", "warnings"), [(GivesLengths, 1), (SaysSo, 0)])
def test_inputs_that_cannot_be_cut_are_passed_on_with_a_warning_unless_it_says_why(bigram, caplog, objective, warnings):
    assert bigram(objective).summary["status"] == "finished"
    assert caplog.text.count("the examples may see each other") == warnings
