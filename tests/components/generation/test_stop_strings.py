"""Stop strings, on a model that says what it is told to."""

import pytest
import torch
from torch import nn

from recipe_components.generation.decoding import Decoder, Request
from recipe_components.lm import GenerationSettings
from recipe_engine import Mesh, RecipeError


class Recites(nn.Module):
    """Says the script after a prompt of one token."""

    def __init__(self, script):
        super().__init__()
        self.script = torch.tensor(script)

    def forward(self, input_ids):
        return nn.functional.one_hot(self.script[None, : input_ids.shape[1]], 259).float()


def decoder(tokenizer, said, stops, most=99):
    model = Recites(tokenizer.encode(f"{said}<|im_end|>"))
    return Decoder(model, tokenizer, Mesh(torch.device("cpu"), "fp32"), GenerationSettings(most), stops)


@pytest.mark.parametrize(
    ("said", "stops", "most", "expected"),
    [
        ("It is 4.\nQ: and 5?", ["\nQ:"], 99, ("It is 4.", False, 11)),
        ("a\nQuite so\nQ: b", ["\nQ:"], 99, ("a\nQuite so", False, 13)),
        ("aaab c", ["c", "aab"], 99, ("a", False, 4)),
        ("中文。中", ["。"], 99, ("中文", False, 9)),
        ("\n\nFirst\n\nSecond", ["\n\n"], 99, ("First", False, 9)),
        ("a EN<|im_start|>D b", ["END"], 99, ("a ", False, 6)),
        ("So the EN", ["END"], 99, ("So the EN", False, 10)),
        ("So the END", ["END"], 9, ("So the EN", True, 9)),
        ("So the END", ["END"], 10, ("So the ", False, 10)),
        ("No END", "END", 99, ("No ", False, 6)),
    ],
)
def test_a_stop_string_ends_the_reply_and_no_part_of_it_is_shown(tokenizer, said, stops, most, expected):
    ours, shown, inputs = decoder(tokenizer, said, stops, most), [], {"input_ids": torch.tensor([[5]])}
    assert ours.reply(inputs, False, shown.append) == expected and "".join(shown) == expected[0]
    assert list(ours.replies([Request(inputs)] * 2, False)) == [(0, expected), (1, expected)]


def test_an_empty_stop_string_is_refused(tokenizer):
    with pytest.raises(RecipeError, match="A stop string is empty"):
        decoder(tokenizer, "a", [""]).reply({"input_ids": torch.tensor([[5]])}, False)
