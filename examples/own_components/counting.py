"""A model, a data set and a callback of a user's own. counting.yaml, beside this file, names them."""

from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from recipe_engine import BaseRecipe, Callback


class Bigram(nn.Module):
    """Predicts each token from the one before it."""

    def __init__(self, vocab_size: PositiveInt, width: PositiveInt = 16) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.head(self.embedding(input_ids))


class Counting:
    """Runs of consecutive numbers. The engine passes `seed` because the signature names it."""

    def __init__(self, seed: int, vocab_size: PositiveInt, size: PositiveInt = 64) -> None:
        starts = torch.randint(vocab_size, (size, 1), generator=torch.Generator().manual_seed(seed))
        self.rows = (starts + torch.arange(8)) % vocab_size

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Tensor:
        return self.rows[index]


def stack(rows: list[Tensor]) -> dict[str, Tensor]:
    return {"input_ids": torch.stack(rows), "labels": torch.stack(rows)}


class StopWhenGood(Callback):
    """Stop once the loss has been under `loss` for `steps` steps in a row. The streak survives a restart."""

    def __init__(self, loss: PositiveFloat, steps: PositiveInt = 3) -> None:
        self.loss = loss
        self.steps = steps
        self.streak = 0

    def after_step(self, run: BaseRecipe) -> None:
        self.streak = self.streak + 1 if run.metrics.read()["loss"] < self.loss else 0
        run.metrics.record({"good/streak": self.streak})
        if self.streak >= self.steps:
            run.step_scheduler.stop(f"the loss stayed under {self.loss}")

    def state_dict(self) -> dict[str, Any]:
        return {"streak": self.streak}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.streak = state["streak"]
