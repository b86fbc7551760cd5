"""Chooses, for a model and then for each micro-batch, the fastest arrangement that leaves the result as it is."""

import logging
import re
from collections.abc import Callable
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import nn

from recipe_components.data.examples import IGNORE_INDEX
from recipe_components.lm import layout
from recipe_components.lm.attention import offer_attention
from recipe_components.lm.batches import NOT_FOR_THE_MODEL, TokenBatch, joined_images
from recipe_components.lm.layout import Arranged, Examples
from recipe_components.lm.probe import Probe
from recipe_components.models.info import has_fixed_rotation
from recipe_engine import Mesh, RecipeError
from recipe_engine.rng import CPU

log = logging.getLogger(__name__)


class Arranger:
    """Arranges micro-batches. It only ever pads without a probe, which needs a model that takes `position_ids`."""

    def __init__(self, model: nn.Module, mesh: Mesh, probe: Probe | None, per_example: bool, share: bool) -> None:
        self.model = model
        self.mesh = mesh
        self.probe = probe
        self.has_fixed_rotation = has_fixed_rotation(model)
        self.attention_per_example = self.share_prefixes = False
        if per_example and probe and offer_attention(model):
            self._try_attention(probe, share)
        self.has_dropout = not mesh.ranks.all(not _has_dropout(model))
        if mesh.size("cp") > 1 and not (self.attention_per_example and self.has_fixed_rotation):
            raise RecipeError(
                f"distributed.cp_size needs objective.attention_per_example and rotations that do not change with the "
                f"length, which this {type(model).__name__} does not have. Use dp_shard_size or tp_size."
            )
        if not self.attention_per_example:
            # A trial needs all ranks, and a micro-batch of several examples may come to only one.
            self.can_pack  # noqa: B018

    def _try_attention(self, probe: Probe, share: bool) -> None:
        objection = probe.objection_to(self._segmented(share))
        if objection and share:
            share, objection = False, probe.objection_to(self._segmented(False))
        if objection:
            log.info(f"{type(self.model).__name__} keeps its own attention, which is slower. With ours: {objection}.")
        else:
            self.attention_per_example, self.share_prefixes = True, share

    def _segmented(self, share: bool) -> Callable[[Examples], Arranged]:
        return partial(layout.segmented, device=self.mesh.device, share=share, trim=self.has_fixed_rotation)

    def arranged(self, batch: TokenBatch, keeps_tokens: bool) -> Arranged:
        """Arrange a batch. With `keeps_tokens`, each token of each example stands in the result once."""
        given = {key: value for key, value in batch.items() if key not in NOT_FOR_THE_MODEL}
        labels, lengths, is_shared_out = batch["labels"], batch.get("example_lengths"), self.mesh.size("cp") > 1
        if is_shared_out and not (lengths and len(given) == 1):
            raise RecipeError("distributed.cp_size needs packed examples and no other input. Remove the collate_fn.")
        may_trim = self.has_fixed_rotation and not keeps_tokens
        if "highest_token" in batch and may_trim:
            return layout.all_labelled(given["input_ids"])
        if not lengths:
            return layout.as_given(given, labels)
        examples = list(zip(given.pop("input_ids")[0].split(lengths), labels[0].split(lengths), strict=True))
        if "example_images" in batch:
            arranged = layout.padded(examples)
            return arranged._replace(inputs=arranged.inputs | joined_images(batch["example_images"], lengths))
        # Other inputs may run along the row, so then no token may move.
        if self.attention_per_example and not given:
            share = self._may_share and not keeps_tokens
            return layout.segmented(examples, CPU if is_shared_out else self.mesh.device, share, may_trim)
        if len(set(lengths)) == 1 < lengths[0] and may_trim and not given:
            return layout.stacked(examples)
        packs = len(examples) > 1 and self._packs
        arranged = layout.end_to_end(examples) if packs else layout.padded(examples)
        return arranged._replace(inputs=given | arranged.inputs)

    def every_token(self, batch: TokenBatch) -> Arranged:
        """Arrange a batch so that `sources` has the position of each token of each example, but of no padding."""
        given = {key: value for key, value in batch.items() if key not in NOT_FOR_THE_MODEL}
        if not (lengths := batch.get("example_lengths")):
            mask = given.get("attention_mask", torch.ones_like(given["input_ids"]))
            return layout.as_given(given, F.pad(torch.where(mask.bool(), 0, IGNORE_INDEX), (1, 0)))
        examples = [(row, F.pad(row, (1, 0))) for row in given.pop("input_ids")[0].split(lengths)]
        if self.attention_per_example and not given and "example_images" not in batch:
            return layout.segmented(examples, self.mesh.device, self._may_share, trim=False)
        arranged = layout.padded(examples)
        images = joined_images(batch["example_images"], lengths) if "example_images" in batch else {}
        return arranged._replace(inputs=given | arranged.inputs | images)

    @property
    def _may_share(self) -> bool:
        return self.share_prefixes and not (self.model.training and self.has_dropout)

    @cached_property
    def can_pack(self) -> bool:
        if self.probe and self.attention_per_example:  # So this is put off, and the weights may have changed since.
            del self.probe.expected
        return bool(self.probe and not self.probe.objection_to(layout.end_to_end))

    @cached_property
    def _packs(self) -> bool:
        if not self.can_pack:
            name = type(self.model).__name__
            log.warning(f"{name} would let packed examples see each other, so they are padded instead.")
        return self.can_pack


def _has_dropout(model: nn.Module) -> bool:
    """Tell whether the model has dropout, as a layer or as a rate that a module passes to a function."""
    return any(
        type(rate) is float and rate > 0 and (re.search("drop|jitter", name) or isinstance(module, nn.Dropout))
        for module in model.modules()
        for name, rate in vars(module).items()
    )
