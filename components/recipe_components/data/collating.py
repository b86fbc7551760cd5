"""Lays a micro-batch's examples end to end."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from recipe_components.data.examples import IGNORE_INDEX, SIDES
from recipe_engine import RecipeError


def packed(examples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Make a batch of one row, with the examples end to end and their `example_lengths`.

    A `Preference` gives its chosen example and then its rejected one, and `example_preferred` tells which is which.
    Examples that are prompts to reply to are also listed under `prompts`.
    """
    if examples and all(map(_is_preference, examples)):
        sides = [(example, side == "chosen") for item in examples for side, example in sides_of(item).items()]
        return packed([example for example, _ in sides]) | {"example_preferred": [is_chosen for _, is_chosen in sides]}
    rows, targets = [], []
    for example in examples:
        _check_packable(example)
        row = torch.as_tensor(example["input_ids"], dtype=torch.long)
        labels = torch.as_tensor(example.get("labels", row), dtype=torch.long).clone()
        if row.ndim != 1 or not len(row) or labels.shape != row.shape:
            raise RecipeError("dataset: an example's input_ids and labels must be flat, not empty, and equally long.")
        if "attention_mask" in example:
            is_real = torch.as_tensor(example["attention_mask"]).bool()
            row, labels = row[is_real], labels[is_real]
        labels[0] = IGNORE_INDEX  # It would be predicted from the end of the example before.
        rows.append(row)
        targets.append(labels)
    lengths = [len(row) for row in rows]
    batch = {"input_ids": torch.cat(rows)[None], "labels": torch.cat(targets)[None], "example_lengths": lengths}
    if prompts := [example["prompt"] for example in examples if "prompt" in example]:
        batch["prompts"] = prompts
    images = [example.get("image_inputs") for example in examples]
    return batch | {"example_images": images} if any(images) else batch


def sides_of(item: Any) -> dict[str, Any]:
    """Return a `Preference`'s examples by side. Any other item is one example, under an empty name."""
    return {side: item[side] for side in SIDES if side in item} if _is_preference(item) else {"": item}


def _is_preference(item: Any) -> bool:
    return isinstance(item, Mapping) and bool(item) and item.keys() <= set(SIDES)


def _check_packable(example: Any) -> None:
    keys = set(example) if isinstance(example, Mapping) else set()
    if "input_ids" not in keys or keys - {"input_ids", "labels", "attention_mask", "image_inputs", "prompt"}:
        found = ", ".join(sorted(keys)) or f"the type {type(example).__name__}"
        raise RecipeError(
            f"dataset: an example has {found}, but only input_ids, labels and attention_mask can be packed. "
            "Return those, or name a dataloader.collate_fn."
        )
