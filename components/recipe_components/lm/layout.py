"""The ways to arrange a micro-batch's examples for the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from recipe_components.data.examples import IGNORE_INDEX
from recipe_engine.mesh import sent_to

# Flat input ids, and unshifted labels. With one label more than it has tokens, an example's last token predicts too.
Examples = Sequence[tuple[Tensor, Tensor]]

# Below this, gathering the shared keys costs more than the shared tokens save.
_SHORTEST_SHARED = 2


class Segment(NamedTuple):
    """An example's own tokens in the row, and the length of the beginning that it shares with an earlier one."""

    start: int
    stop: int
    shared: int

    @property
    def example_length(self) -> int:
        return self.shared + self.stop - self.start


@dataclass(frozen=True)
class Layout:
    """Where each example's tokens stand in the row.

    Attributes:
        paths: For one segment after another, where each token of its whole example stands in the row.
        group: The ranks that share out the row, if several do. `paths` then count through all their tokens.
    """

    segments: list[Segment]
    paths: Tensor
    group: Any = None

    @property
    def shares_tokens(self) -> bool:
        return self.group is not None or any(segment.shared for segment in self.segments)

    @cached_property
    def boundaries(self) -> Tensor:
        """The boundaries between the segments, in the row and in `paths`."""
        in_row = [segment.stop for segment in self.segments]
        in_paths = accumulate(segment.example_length for segment in self.segments)
        return sent_to(torch.tensor([[0, *in_row], [0, *in_paths]], dtype=torch.int32), self.paths.device)


class Arranged(NamedTuple):
    """A micro-batch as the model takes it.

    Attributes:
        sources: For each of `targets`, the position that predicts it, counted through all rows.
        owners: For each of them, the number of its example.
    """

    inputs: dict[str, Any]
    sources: Tensor
    targets: Tensor
    owners: Tensor


def as_given(inputs: dict[str, Any], labels: Tensor) -> Arranged:
    width = inputs["input_ids"].shape[1]
    targets = F.pad(labels[:, 1:], (0, width + 1 - labels.shape[1]), value=IGNORE_INDEX).flatten()
    sources = (targets != IGNORE_INDEX).nonzero().flatten()
    return Arranged(inputs, sources, targets[sources], sources // width)


def padded(examples: Examples) -> Arranged:
    """Padding on the right needs no mask: a causal model never looks ahead."""
    input_ids = pad_sequence([input_ids for input_ids, _ in examples], batch_first=True)
    labels = pad_sequence([labels for _, labels in examples], batch_first=True, padding_value=IGNORE_INDEX)
    return as_given({"input_ids": input_ids}, labels)


def stacked(examples: Examples) -> Arranged:
    """Examples of one length, each without its last token, from which nothing is predicted."""
    input_ids, labels = (torch.stack(part) for part in zip(*examples, strict=True))
    targets = labels[:, 1:].flatten()
    sources = (targets != IGNORE_INDEX).nonzero().flatten()
    owners = sources // (labels.shape[1] - 1)
    return Arranged({"input_ids": input_ids[:, :-1].contiguous()}, sources, targets[sources], owners)


def all_labelled(rows: Tensor) -> Arranged:
    """Arrange rows as `stacked` does, but without reading a value, so as not to wait for their device."""
    input_ids = rows[:, :-1].contiguous()
    sources = torch.arange(input_ids.numel(), device=rows.device)
    return Arranged({"input_ids": input_ids}, sources, rows[:, 1:].flatten(), sources // input_ids.shape[1])


def end_to_end(examples: Examples) -> Arranged:
    """transformers tells the examples apart by their positions, and makes a mask the size of the row."""
    return _in_one_row(examples, share=False, trim=False)[0]


def segmented(examples: Examples, device: torch.device, share: bool, trim: bool) -> Arranged:
    """Arrange examples in one row, for attention within each.

    Args:
        share: Let tokens that examples begin with alike stand only once.
        trim: Leave out the tokens at an example's end from which nothing is predicted.
    """
    arranged, segments, paths = _in_one_row(examples, share, trim)
    # With no mask, transformers would read the positions back from the device to look for packed examples.
    arranged.inputs["attention_mask"] = torch.ones_like(arranged.inputs["input_ids"], dtype=torch.bool)
    arranged.inputs["example_layout"] = Layout(segments, sent_to(paths, device))
    return arranged


def _in_one_row(examples: Examples, share: bool, trim: bool) -> tuple[Arranged, list[Segment], Tensor]:
    numbered = list(enumerate(examples))
    if share:  # In this order, each example has its longest common beginning with the one before it.
        numbered.sort(key=lambda item: item[1][0].tolist())
    tokens, positions, segments, paths, labelled = [], [], [], [], []
    previous = path = torch.empty(0, dtype=torch.long)
    used = 0
    for number, (input_ids, labels) in numbered:
        predicting = (labels[1:] != IGNORE_INDEX).nonzero().flatten()
        if trim:
            input_ids = input_ids[: int(predicting[-1]) + 1 if len(predicting) else 1]
        shared = _common_length(previous, input_ids) if share else 0
        segment = Segment(used, used + len(input_ids) - shared, shared)
        path = torch.cat([path[:shared], torch.arange(segment.start, segment.stop)])
        if segment.stop > segment.start:
            tokens.append(input_ids[shared:])
            positions.append(torch.arange(shared, len(input_ids)))
            segments.append(segment)
            paths.append(path)
        labelled.append(torch.stack([path[predicting], labels[predicting + 1], torch.full_like(predicting, number)]))
        previous, used = input_ids, segment.stop
    inputs = {"input_ids": torch.cat(tokens)[None], "position_ids": torch.cat(positions)[None]}
    return Arranged(inputs, *torch.cat(labelled, 1)), segments, torch.cat(paths)


def _common_length(first: Tensor, second: Tensor) -> int:
    length = min(len(first), len(second))
    common = int((first[:length] == second[:length]).cumprod(0).sum())
    return common if common >= _SHORTEST_SHARED else 0
