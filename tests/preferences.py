"""The example's preference loss at a tiny size, and the same in a plain PyTorch loop."""

import itertools

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from recipe_components.models import ByteTokenizer
from tests.helpers import ROOT, chat, write_jsonl

RECIPE = ROOT / "examples/preferences/preference.yaml"
_ROWS = [("Is it on?", "Yes."), ("And the fan?", "It is off now."), ("Count.", "1 2 3"), ("Hi", "Hello"), ("Bye", "o/")]
_OPTIMIZER = {"lr": 0.05, "eps": 0.1, "weight_decay": 0}


def overrides(model_folder, folder):
    """Steps of 3, 2 and 3 pairs."""
    return {
        "model.pretrained_model_name_or_path": str(model_folder),
        "tokenizer._target_": "recipe_components.models.ByteTokenizer",
        "peft": None,
        "dataset.path": str(write_jsonl(folder / "pairs.jsonl", [{"messages": chat(*row)} for row in _ROWS])),
        "validation_dataset": None,
        "dataloader.shuffle": False,
        "optimizer": _OPTIMIZER,
        "step_scheduler": {"global_batch_size": 3, "local_batch_size": 2, "max_steps": 3},
    }


def plain_loop(model_folder):
    """Return the trained weights, from one stock forward pass for each reply."""
    model, reference = (AutoModelForCausalLM.from_pretrained(model_folder) for _ in range(2))
    optimizer, tokenizer = torch.optim.AdamW(model.parameters(), **_OPTIMIZER), ByteTokenizer()

    def reward(request, reply):
        prompt = tokenizer.encode(f"<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n")
        tokens = torch.tensor([prompt + tokenizer.encode(f"{reply}<|im_end|>")])
        ours, frozen = (
            own(tokens).logits[0, :-1].log_softmax(1).gather(1, tokens[0, 1:, None])[len(prompt) - 1 :].sum()
            for own in (model, reference)
        )
        return 0.1 * (ours - frozen.detach())

    pairs = [(*row, following[1]) for row, following in itertools.pairwise([*_ROWS, _ROWS[0]])]
    for step in (pairs[:3], pairs[3:], pairs[:3]):
        margins = torch.stack([reward(request, good) - reward(request, bad) for request, good, bad in step])
        (-F.logsigmoid(margins)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: weight.detach() for name, weight in model.named_parameters()}
