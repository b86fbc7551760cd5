"""Keeps packed examples apart for an objective that hands their row to the model as it is."""

import logging
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_leaves, tree_map

from recipe_components.data.examples import IGNORE_INDEX

log = logging.getLogger(__name__)


class Rows(NamedTuple):
    """Packed examples that go through the model in a row each.

    Attributes:
        places: Where each token of the packed row stands among those rows, counted through all of them.
        logits_to_keep: The positions of the packed row whose logits the objective asked a transformers model for.
    """

    shape: tuple[int, int]
    places: Tensor
    logits_to_keep: Tensor | int

    def packed_again(self, output: Any) -> Any:
        """Return the output that the model would have given for the packed row, had it kept the examples apart."""
        if isinstance(output, Tensor | Mapping | Sequence):
            output = tree_map(self._joined, output)
        else:  # Such as a dataclass.
            vars(output := copy(output)).update(tree_map(self._joined, vars(output)))
        if isinstance(kept := self.logits_to_keep, Tensor) or kept:
            output.logits = output.logits[:, kept if isinstance(kept, Tensor) else slice(-kept, None)]
        return output

    def _joined(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.shape[:2] == self.shape:
            return value.flatten(0, 1).index_select(0, self.places)[None]
        is_flat = isinstance(value, Tensor) and value.shape[:1] == (self.shape[0] * self.shape[1],)  # As routers' are.
        return value.index_select(0, self.places) if is_flat else value


def in_a_row_each(inputs: dict[str, Any], lengths: list[int], objective: str) -> tuple[dict[str, Any], Rows | None]:
    """Cut the packed row into padded ones. Padding on the right needs no mask, as a causal model never looks ahead."""
    widths = sum(lengths), sum(lengths) - 1  # The last token predicts nothing, so it may have been left out.
    tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
    has_row = any(item.ndim > 1 and item.shape[1] in widths for item in tensors)
    has_full_mask = any(item.ndim > 2 and item.shape[-2] == item.shape[-1] in widths for item in tensors)
    if has_full_mask or not has_row:
        return inputs, None
    cut = {name: item for name, item in inputs.items() if name != "logits_to_keep" and not _is_setting(item)}
    shapes = {item.shape[:2] if isinstance(item, Tensor) else None for item in cut.values()}
    if not (width := next((width for width in widths if shapes == {(1, width)}), None)):
        _warn_once(objective)
        return inputs, None
    lengths = [*lengths[:-1], width - sum(lengths[:-1])]
    padded = inputs | {
        name: pad_sequence(list(item[0].split(lengths)), True, IGNORE_INDEX if name == "labels" else 0)
        for name, item in cut.items()
    }
    places = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).flatten().nonzero().flatten()
    return padded, Rows((len(lengths), max(lengths)), places, padded.pop("logits_to_keep", 0))


def _is_setting(value: object) -> bool:
    return value is None or isinstance(value, int | float | str) or (isinstance(value, Tensor) and not value.ndim)


@cache
def _warn_once(objective: str) -> None:
    log.warning(
        f"objective: {objective} gives the model several examples in one row, with inputs that cannot be cut into a "
        "row for each, so the examples may see each other. Use recipe_components.lm.LanguageModel, or a "
        "dataloader.collate_fn that pads. If your inputs do keep them apart, set `keeps_examples_apart = True` on it."
    )
