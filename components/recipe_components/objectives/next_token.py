"""The loss of a causal language model."""

import inspect
import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from recipe_components.data.examples import NOT_TAUGHT
from recipe_components.objectives.isolation import keeps_examples_apart
from recipe_engine.errors import RecipeError
from recipe_engine.mesh import Mesh

log = logging.getLogger(__name__)


class NextToken:
    """Cross-entropy of each taught token, given the tokens before it.

    A batch has `input_ids` and `labels` of one shape, unshifted, with -100 where nothing is taught. If it has
    `example_lengths`, its one row is several examples end to end. Any other key goes to the model.
    """

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self.model = model
        self.mesh = mesh
        self.arguments = inspect.signature(model.forward).parameters
        # With its cache on, a transformers model lets packed examples see each other.
        self.fixed = {"use_cache": False} if "use_cache" in self.arguments else {}

    def count(self, batch: Mapping[str, Any]) -> int:
        if not isinstance(batch, Mapping) or not {"input_ids", "labels"} <= batch.keys():
            raise RecipeError(
                "objective: a batch needs input_ids and labels. Mend the collate_fn, or name an objective."
            )
        return int((batch["labels"][:, 1:] != NOT_TAUGHT).sum())

    def prepare(self, batch: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs = dict(batch)
        labels, lengths = inputs.pop("labels"), inputs.pop("example_lengths", None)
        self._check_fit(inputs["input_ids"], max(lengths) if lengths else labels.shape[1])
        mask = inputs.get("attention_mask")
        num_tokens = int(mask.sum()) if mask is not None and mask.ndim == 2 else labels.numel()
        if lengths and len(lengths) > 1 and self._can_pack:
            inputs["position_ids"] = torch.cat([torch.arange(length) for length in lengths])[None]
        elif lengths and len(lengths) > 1:
            # Padding on the right needs no mask: a causal model never looks ahead.
            inputs["input_ids"] = pad_sequence(list(inputs["input_ids"][0].split(lengths)), batch_first=True)
            labels = pad_sequence(list(labels[0].split(lengths)), batch_first=True, padding_value=NOT_TAUGHT)
        targets = F.pad(labels[:, 1:], (0, 1), value=NOT_TAUGHT)
        if "logits_to_keep" in self.arguments:
            inputs["logits_to_keep"] = (targets != NOT_TAUGHT).any(dim=0).nonzero().flatten()
        target = {"targets": targets, "kept": inputs.get("logits_to_keep"), "num_tokens": num_tokens}
        return inputs | self.fixed, target

    def loss(self, output: Any, target: Mapping[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        logits, targets = getattr(output, "logits", output), target["targets"]
        if logits.shape[1] != targets.shape[1]:
            targets = targets[:, target["kept"]]
        loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
        return loss, {"num_tokens": target["num_tokens"]}

    @cached_property
    def _can_pack(self) -> bool:
        if "position_ids" in self.arguments and keeps_examples_apart(self.model, self.mesh, self.fixed):
            return True
        log.warning(
            f"{type(self.model).__name__} would let packed examples see each other, so they are padded instead."
        )
        return False

    def _check_fit(self, input_ids: Tensor, longest: int) -> None:
        config = getattr(self.model, "config", None)
        vocabulary = getattr(config, "vocab_size", None)
        if vocabulary and (highest := int(input_ids.max())) >= vocabulary:
            raise RecipeError(
                f"The data has token {highest}, but the model knows only {vocabulary} tokens. "
                "Use the model's own tokenizer, or raise model.config.vocab_size for a model with random weights."
            )
        positions = getattr(config, "max_position_embeddings", None)
        if positions and 0 < positions < longest and not getattr(config, "rope_parameters", None):
            raise RecipeError(
                f"An example has {longest} tokens, but the model has only {positions} positions. "
                f"Set max_length: {positions} on each data set."
            )
