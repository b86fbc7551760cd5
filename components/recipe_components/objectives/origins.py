"""A micro-batch's metrics for each data set of a mixture, and its images."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recipe_components.lm.batches import TokenBatch, lengths_of
from recipe_components.lm.layout import Arranged
from recipe_engine import ENDLESS, RecipeError


class Origins(NamedTuple):
    """The data sets of a micro-batch's label tokens.

    Attributes:
        numbers: For each, the place of its data set in `names`.
    """

    names: list[str]
    numbers: Tensor
    weights: Tensor | None

    def summed(self, losses: Tensor) -> dict[str, Tensor]:
        each = torch.stack([losses, torch.ones_like(losses)], 1)
        sums = each.new_zeros(len(self.names), 2).index_add_(0, self.numbers, each)
        return {
            f"data/{name}/{key}": amount
            for name, (loss, count) in zip(self.names, sums, strict=True)
            for key, amount in (("loss", loss), ("num_label_tokens", count.long()))
        }


def origins_in(batch: TokenBatch, arranged: Arranged) -> Origins | None:
    if not (origins := batch.get("example_origins")):
        return None
    if len(origins) != len(lengths_of(batch)):
        raise RecipeError("dataloader.collate_fn must give a row for each example, in order, to be used on a mixture.")
    names = list(dict.fromkeys(origin.name for origin in origins))
    numbers = torch.tensor([names.index(origin.name) for origin in origins])
    weights = torch.tensor([float(origin.loss_weight) for origin in origins])
    return Origins(names, numbers[arranged.owners], weights[arranged.owners] if (weights != 1).any() else None)


def counts_in(batch: TokenBatch, arranged: Arranged) -> dict[str, Any]:
    lengths, origins, images = lengths_of(batch), batch.get("example_origins"), batch.get("example_images")
    rows, width = arranged.inputs["input_ids"].shape
    groups = [own["group"] for own in batch.get("example_outcomes", ())]  # A prompt's replies are one example.
    counts: Counter[str] = Counter(num_tokens=sum(lengths))
    for number, length in enumerate(lengths if origins or images else ()):
        own: dict[str, Any] = {
            "num_images": images[number]["count"] if images and images[number] else 0,
            "num_padding_tokens": max(width - length, 0) if rows == len(lengths) else 0,
        }
        counts.update({f"data/{key}": amount for key, amount in own.items()})
        if origins:
            share = 1 / groups.count(groups[number]) if groups else 1
            own |= {"num_examples": share, "num_tokens": length}
            own |= {} if origins[number].size == ENDLESS else {"num_epochs": share / origins[number].size}
            counts.update({f"data/{origins[number].name}/{key}": amount for key, amount in own.items()})
    return dict(counts)
