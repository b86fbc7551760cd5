"""Context parallelism: each rank takes some of a row's tokens, and attends to the keys of all ranks."""

import itertools
import math
from collections.abc import Iterator
from copy import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from recipe_components.lm.boundaries import EXAMPLE_PLACES
from recipe_components.lm.layout import Arranged, Layout, Segment
from recipe_engine import Mesh
from recipe_engine.mesh import sent_to


class Share(NamedTuple):
    """One rank's part of a row, and where its tokens stand in the whole. Those past the row's end are padding."""

    arranged: Arranged
    tokens: Tensor


def own_share(whole: Arranged, mesh: Mesh) -> Share:
    """Cut up a `segmented` row. Rank r gets the r-th piece from each end, so that all attend about as much."""
    size, layout, length = mesh.size("cp"), whole.inputs["example_layout"], whole.inputs["input_ids"].shape[1]
    piece = math.ceil(length / (2 * size))
    pieces = torch.arange(2 * size * piece).view(2 * size, piece)
    by_rank = torch.cat([pieces[:size], pieces[size:].flip(0)], 1)
    gathered_at, tokens = by_rank.flatten().argsort(), by_rank[mesh.index("cp")]
    padding = 2 * size * piece - length
    # The padding is an example of its own.
    segments = [*layout.segments, Segment(length, length + padding, 0)]
    paths = torch.cat([layout.paths, torch.arange(length, length + padding)])
    cuts = [cut for start in (int(tokens[0]), int(tokens[piece])) for cut in _cuts(segments, paths, start, piece)]
    ends = list(itertools.accumulate(count for count, _ in cuts))
    own = [Segment(end - count, end, len(path) - count) for end, (count, path) in zip(ends, cuts, strict=True)]
    keys = sent_to(gathered_at[torch.cat([path for _, path in cuts])], mesh.device)
    inputs = {
        name: F.pad(whole.inputs[name], (0, padding), value=name == "attention_mask")[:, tokens]
        for name in ("input_ids", "position_ids", "attention_mask")
    }
    places = gathered_at[whole.sources] - mesh.index("cp") * len(tokens)
    is_here = (places >= 0) & (places < len(tokens))
    inputs |= {"example_layout": Layout(own, keys, mesh.group("cp"))}  # type: ignore[dict-item]
    if EXAMPLE_PLACES in whole.inputs:
        inputs[EXAMPLE_PLACES] = kept = copy(whole.inputs[EXAMPLE_PLACES])
        kept.own = tokens
    return Share(Arranged(inputs, places[is_here], whole.targets[is_here], whole.owners[is_here]), tokens)


def _cuts(segments: list[Segment], paths: Tensor, start: int, length: int) -> Iterator[tuple[int, Tensor]]:
    """Yield, for each example that reaches into this piece, its tokens there and its path up to the last of them."""
    for segment, path in zip(segments, paths.split([segment.example_length for segment in segments]), strict=True):
        first, stop = max(segment.start, start), min(segment.stop, start + length)
        if first < stop:
            yield stop - first, path[: segment.shared + stop - segment.start]
