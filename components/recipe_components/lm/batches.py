"""What can be done with a batch of tokens before it is arranged."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from recipe_components.data.examples import IGNORE_INDEX, Example, ImageInputs
from recipe_components.models.new_tokens import unknown_token
from recipe_engine import RecipeError

TokenBatch = Mapping[str, Any]

# Lists with an item for each example.
PER_EXAMPLE = ("example_lengths", "example_origins", "example_images", "example_preferred", "example_outcomes")
NOT_FOR_THE_MODEL = (*PER_EXAMPLE, "prompts", "labels", "highest_token")


def count_label_tokens(batch: TokenBatch) -> int:
    if not isinstance(batch, Mapping) or not {"input_ids", "labels"} <= batch.keys():
        raise RecipeError("objective: a batch needs input_ids and labels. Mend the collate_fn, or name an objective.")
    following = batch["labels"][:, 1:]
    return following.numel() if "highest_token" in batch else int((following != IGNORE_INDEX).sum())


def lengths_of(batch: TokenBatch) -> list[int]:
    """Return the length of each example, without padding."""
    mask, (rows, width) = batch.get("attention_mask"), batch["input_ids"].shape
    has_mask = mask is not None and mask.ndim == 2
    return batch.get("example_lengths") or (batch["attention_mask"].sum(1).tolist() if has_mask else [width] * rows)


def examples_of(batch: TokenBatch) -> list[Example]:
    """Undo `packed`."""
    tokens, labels = (batch[key][0].split(batch["example_lengths"]) for key in ("input_ids", "labels"))
    return [{"input_ids": own.tolist(), "labels": marks.tolist()} for own, marks in zip(tokens, labels, strict=True)]


def label_counts(batch: TokenBatch) -> Tensor:
    """Count the label tokens of each example of a packed batch."""
    return torch.stack([own[1:].sum() for own in (batch["labels"][0] != IGNORE_INDEX).split(batch["example_lengths"])])


def halves(batch: TokenBatch, unit: int = 1) -> list[TokenBatch]:
    """Cut a batch in two, between groups of `unit` examples.

    It stays whole if it is one group, or has inputs of which it is not known how they follow the examples.
    """
    lengths = batch.get("example_lengths")
    tensors = {key: value for key, value in batch.items() if key not in (*PER_EXAMPLE, "highest_token")}
    half = len(lengths or batch["labels"]) // (2 * unit) * unit
    if not half or not all(getattr(value, "shape", None) == batch["labels"].shape for value in tensors.values()):
        return [batch]
    examples = slice(half), slice(half, None)
    seam = sum(lengths[:half]) if lengths else 0
    tokens = ((..., slice(seam)), (..., slice(seam, None))) if lengths else examples
    return [
        dict(batch)
        | {key: value[own_tokens] for key, value in tensors.items()}
        | {key: batch[key][own] for key in PER_EXAMPLE if key in batch}
        for own, own_tokens in zip(examples, tokens, strict=True)
    ]


def check_tokens(batch: TokenBatch, vocabulary: int | None) -> None:
    labels, highest = batch["labels"], batch.get("highest_token")
    if highest is None:
        highest = int(max(batch["input_ids"].max(), labels.max()))
        if (wrong := labels[(labels < 0) & (labels != IGNORE_INDEX)]).numel():
            raise RecipeError(f"The data has the label {int(wrong[0])}. Use {IGNORE_INDEX} where nothing is taught.")
    if vocabulary and highest >= vocabulary:
        raise unknown_token(highest, vocabulary)


def check_length(inputs: Mapping[str, Any], longest: int, positions: int | None) -> None:
    used = int(inputs["position_ids"].max()) + 1 if "position_ids" in inputs else inputs["input_ids"].shape[1]
    if positions and positions < used:
        raise RecipeError(
            f"An example has {longest} tokens, but the model has only {positions} positions. "
            f"Set max_length: {positions} on each data set, or that as its sequence_length."
        )


def joined_images(examples: Sequence[ImageInputs | None], lengths: Sequence[int]) -> dict[str, Tensor]:
    """The model's arguments for these examples in a row each, padded with zeros to the largest of their own."""
    present = [example for example in examples if example]
    joined = {"attention_mask": _padded_together([torch.ones(1, length, dtype=torch.long) for length in lengths])}
    for name, like in {name: item for example in present for name, item in example["per_token"].items()}.items():
        rows = (example["per_token"].get(name, like[:0]) if example else like[:0] for example in examples)
        # The last makes them as wide as the tokens, should the longest example have none.
        widest = like.new_zeros(0, max(lengths), *like.shape[1:])
        joined[name] = _padded_together([*(row[None] for row in rows), widest])
    for name in dict.fromkeys(name for example in present for name in example["per_image"]):
        joined[name] = _padded_together([item["per_image"][name] for item in present if name in item["per_image"]])
    return joined


def _padded_together(parts: Sequence[Tensor]) -> Tensor:
    shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]

    def padding(part: Tensor) -> list[int]:
        return [side for most, size in zip(shape[::-1], part.shape[:0:-1], strict=True) for side in (0, most - size)]

    return torch.cat([F.pad(part, padding(part)) for part in parts])
