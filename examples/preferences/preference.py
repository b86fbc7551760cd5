"""Direct preference optimization (DPO), written on the public interface alone. preference.yaml names these parts."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from recipe_components.lm import LanguageModel, packed
from recipe_engine import OptionError

Example = dict[str, list[int]]


class Pairs:
    """Conversations of one request and one reply. That reply is preferred to the next different one in the file.

    Args:
        path: A JSONL file whose rows have `messages`.
    """

    def __init__(self, tokenizer: Any, path: Path) -> None:
        rows = [json.loads(line)["messages"] for line in path.read_text(encoding="utf-8").splitlines()]
        replies = [reply["content"] for _, reply in rows]
        if len(set(replies)) < 2:
            raise OptionError("path", "needs at least two different replies.")
        self.tokenizer = tokenizer
        self.pairs = []
        for number, (request, reply) in enumerate(rows):
            other = next(text for text in replies[number:] + replies if text != reply["content"])
            self.pairs.append([self._example(request, reply["content"]), self._example(request, other)])

    def _example(self, request: dict[str, str], reply: str) -> Example:
        prompt = self.tokenizer.apply_chat_template([request], add_generation_prompt=True, tokenize=False)
        asked = self.tokenizer.encode(prompt, add_special_tokens=False)
        answered = [*self.tokenizer.encode(reply, add_special_tokens=False), self.tokenizer.eos_token_id]
        return {"input_ids": asked + answered, "labels": [-100] * len(asked) + answered}

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> list[Example]:
        return self.pairs[index]

    def collate(self, pairs: list[list[Example]]) -> dict[str, Any]:
        """Pack each chosen reply before its rejected one. The prompt that they share is then computed once."""
        return packed([example for pair in pairs for example in pair])


class Preference:
    """Raise the chosen reply's probability against the rejected one's, each relative to a frozen reference.

    Args:
        beta: The higher it is, the closer the model stays to the reference.
    """

    def __init__(self, model: nn.Module, models: dict[str, nn.Module], beta: PositiveFloat = 0.1) -> None:
        if "reference" not in models:
            raise OptionError("", "needs a frozen model to compare with. Name it as models.reference.")
        self.policy = LanguageModel(model)
        self.reference = LanguageModel(models["reference"])
        self.beta = beta

    def count(self, batch: dict[str, Any]) -> int:
        """The loss is a mean over the pairs of the whole step, whatever the micro-batches and the ranks."""
        return len(batch["example_lengths"]) // 2

    def prepare(self, batch: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        with torch.no_grad():
            reference = _sums(self.reference.token_logprobs(batch))
        inputs, reading = self.policy.request_logprobs(batch)
        return inputs, (reading, reference, sum(batch["example_lengths"]))

    def loss(self, output: Any, target: Any) -> tuple[Tensor, dict[str, Any]]:
        reading, reference, tokens = target
        rewards = self.beta * (_sums(self.policy.by_example(output, reading)) - reference)
        chosen, rejected = rewards.view(-1, 2).unbind(1)
        margins = chosen - rejected
        sums = {"margin": margins.sum(), "accuracy": (margins > 0).sum(), "num_tokens": tokens}
        return -F.logsigmoid(margins).sum(), sums


def _sums(logprobs: list[Tensor]) -> Tensor:
    return torch.stack([reply.sum() for reply in logprobs])
