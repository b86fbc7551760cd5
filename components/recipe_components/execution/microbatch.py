"""One micro-batch on its way through an objective and the model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only

from recipe_components.data.examples import IGNORE_INDEX
from recipe_components.lm.head import HEAD_REQUEST
from recipe_engine import Batch, Filler, Metrics, Objective
from recipe_engine.mesh import moved_to


class _Rows(NamedTuple):
    """Packed examples that went through the model in a row each.

    Attributes:
        places: Where each token of the packed row stands among those rows, counted through all of them.
        logits_to_keep: The positions of the packed row whose logits the objective asked a transformers model for.
    """

    shape: tuple[int, int]
    places: Tensor
    logits_to_keep: Tensor | int

    def packed_again(self, output: Any) -> Any:
        def joined(tensor: Tensor) -> Tensor:
            is_by_token = tensor.shape[:2] == self.shape
            return tensor.flatten(0, 1).index_select(0, self.places)[None] if is_by_token else tensor

        output, kept = tree_map_only(Tensor, joined, output), self.logits_to_keep
        if isinstance(kept, Tensor) or kept:
            output.logits = output.logits[:, kept if isinstance(kept, Tensor) else slice(-kept, None)]
        return output


class Microbatch(NamedTuple):
    """The model's arguments and the objective's target, on the device."""

    inputs: dict[str, Any]
    target: Any
    is_filler: bool
    rows: _Rows | None

    def loss(self, objective: Objective, output: Any) -> tuple[Tensor, dict[str, Any]]:
        return objective.loss(self.rows.packed_again(output) if self.rows else output, self.target)

    def tallied(self, loss: Tensor, sums: dict[str, Any], metrics: Metrics) -> Tensor:
        """Add this micro-batch's sums to the metrics, and return its loss as it is to be differentiated."""
        if self.is_filler:
            return loss * 0
        metrics.add(Metrics(sums=tree_map_only(Tensor, Tensor.detach, {"loss": loss, **sums})))
        return loss


def prepare(objective: Objective, batch: Batch, device: torch.device) -> Microbatch:
    """Have the objective prepare a batch. If it hands packed examples on as they are, each gets a row of its own.

    It then gets the model's output back as one packed row, so it need not know that they would have seen each other.
    """
    is_filler = isinstance(batch, Filler)
    batch = batch.batch if is_filler else batch
    (inputs, target), rows = objective.prepare(batch), None
    lengths = list(batch.get("example_lengths") or ()) if isinstance(batch, Mapping) else []
    if len(lengths) > 1 and not _keeps_examples_apart(inputs):
        inputs, rows = _in_a_row_each(inputs, lengths)
    return moved_to(Microbatch(inputs, target, is_filler, rows), device)


def _keeps_examples_apart(inputs: Mapping[str, Any]) -> bool:
    """`LanguageModel` does, and so does a full mask. transformers heeds restarting positions only with no cache."""
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    if inputs.keys() & {"example_layout", HEAD_REQUEST} or (mask is not None and mask.ndim > 2):
        return True
    return inputs.get("use_cache") is False and positions is not None and int((positions == 0).sum()) > 1


def _in_a_row_each(inputs: Mapping[str, Any], lengths: list[int]) -> tuple[dict[str, Any], _Rows | None]:
    """Padding on the right needs no mask, because a causal model never looks ahead."""
    # The last token predicts nothing, so the objective may have left it out.
    shapes = [(1, sum(lengths)), (1, sum(lengths) - 1)]
    along = {name: item for name, item in inputs.items() if isinstance(item, Tensor) and item.shape[:2] in shapes}
    if len(widths := {item.shape[1] for item in along.values()}) != 1:
        return dict(inputs), None
    lengths = [*lengths[:-1], widths.pop() - sum(lengths[:-1])]
    padded = dict(inputs) | {
        name: pad_sequence(list(item[0].split(lengths)), True, IGNORE_INDEX if name == "labels" else 0)
        for name, item in along.items()
    }
    places = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).flatten().nonzero().flatten()
    return padded, _Rows((len(lengths), max(lengths)), places, padded.pop("logits_to_keep", 0))
