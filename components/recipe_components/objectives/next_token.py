"""The loss of a causal language model."""

import inspect
import logging
import math
import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from recipe_components.data.examples import NOT_TAUGHT
from recipe_components.objectives import layout
from recipe_components.objectives.attention import offer_attention
from recipe_components.objectives.chunked_loss import working_bytes
from recipe_components.objectives.context import own_share
from recipe_components.objectives.head import LossInHead, SummedLoss
from recipe_components.objectives.layout import Arranged, Examples
from recipe_components.objectives.probe import Probe
from recipe_components.objectives.routing import Routing, examples_in
from recipe_components.parallel.rules import SHARED_TOKENS
from recipe_engine.config.spec import Recipe
from recipe_engine.errors import RecipeError
from recipe_engine.mesh import Mesh
from recipe_engine.rng import CPU

log = logging.getLogger(__name__)


class NextToken:
    """Cross-entropy of each taught token, given the tokens before it.

    A batch has `input_ids` and `labels` of one shape, unshifted, with -100 where nothing is taught. If it has
    `example_lengths`, its one row is several examples end to end. Any other key goes to the model.

    Each shortcut below is first tried on a few tokens, and is left out where it would change the result.

    Args:
        attention_per_example: Attend within each example, with no mask the size of the row. It gives way to a
            `model.attn_implementation` that the recipe names.
        share_prefixes: Compute once what the examples of a micro-batch begin with alike. It needs
            `attention_per_example`, and is not used in training if the model has dropout.
        chunked_logits: Make logits for taught tokens only, a bounded number at a time.
        aux_loss_coef: For a mixture of experts, the weight of the loss that evens out their load in training. By
            default the config's `router_aux_loss_coef` if it sets `output_router_logits`, and otherwise 0.
    """

    provides = (SHARED_TOKENS,)
    free_on_resume = ("attention_per_example", "share_prefixes", "chunked_logits")

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        recipe: Recipe,
        attention_per_example: bool = True,
        share_prefixes: bool = True,
        chunked_logits: bool = True,
        aux_loss_coef: NonNegativeFloat | None = None,
    ) -> None:
        self.model = model
        self.mesh = mesh
        self.arguments = inspect.signature(model.forward).parameters
        # With its cache on, a transformers model lets packed examples see each other.
        self.fixed = {"use_cache": False} if "use_cache" in self.arguments else {}
        self.routing = Routing(model, mesh, aux_loss_coef)
        if getattr(getattr(model, "config", None), "output_router_logits", False):
            self.fixed["output_router_logits"] = False
        self.probe = Probe(model, mesh, self.fixed) if hasattr(model, "get_input_embeddings") else None
        self.chunked_logits = chunked_logits and self.probe is not None and self.probe.finds_head_plain()
        self.attention_per_example = self.share_prefixes = False
        if attention_per_example and not recipe.specs["model"].options.get("attn_implementation"):
            self._try_attention(share_prefixes)
        if self.chunked_logits and self.probe and self.probe.squash:
            LossInHead(model, self.probe.squash)
        self.has_dropout = not mesh.ranks.all(not _has_dropout(model))
        if mesh.size("cp") > 1 and not (self.attention_per_example and self._has_fixed_rotation):
            raise RecipeError(
                f"distributed.cp_size needs objective.attention_per_example and rotations that do not change with the "
                f"length, which this {type(model).__name__} does not have. Use dp_shard_size or tp_size."
            )
        if mesh.ranks.count > 1 and not self.attention_per_example:
            # A trial needs all ranks, and a micro-batch of several examples may come to only one.
            self._can_pack  # noqa: B018

    def _try_attention(self, share: bool) -> None:
        if self.probe is None or "position_ids" not in self.arguments or not offer_attention(self.model):
            return
        objection = self.probe.objection_to(self._segmented(share))
        if objection and share:
            share, objection = False, self.probe.objection_to(self._segmented(False))
        if objection:
            log.info(f"{type(self.model).__name__} keeps its own attention, which is slower. With ours: {objection}.")
        else:
            self.attention_per_example, self.share_prefixes = True, share

    def _segmented(self, share: bool) -> Callable[[Examples], Arranged]:
        return partial(layout.segmented, device=self.mesh.device, share=share, trim=self._has_fixed_rotation)

    @cached_property
    def _has_fixed_rotation(self) -> bool:
        """Some kinds of rotary embedding change with the length of the input."""
        return not re.search(
            "dynamic|longrope", str(getattr(getattr(self.model, "config", None), "rope_parameters", ""))
        )

    def count(self, batch: Mapping[str, Any]) -> int:
        if not isinstance(batch, Mapping) or not {"input_ids", "labels"} <= batch.keys():
            raise RecipeError(
                "objective: a batch needs input_ids and labels. Mend the collate_fn, or name an objective."
            )
        return int((batch["labels"][:, 1:] != NOT_TAUGHT).sum())

    def prepare(self, batch: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        given = dict(batch)
        labels, lengths = given.pop("labels"), given.pop("example_lengths", None)
        self._check_tokens(given["input_ids"], labels)
        mask = given.get("attention_mask")
        num_tokens = int(mask.sum()) if mask is not None and mask.ndim == 2 else labels.numel()
        arranged = self._arrange(given, labels, lengths)
        self._check_length(arranged.inputs, max(lengths) if lengths else labels.shape[1])
        target: dict[str, Any] = {"num_tokens": 0 if self.mesh.index("cp") else num_tokens}
        if self._routes:
            target["examples"] = examples_in(arranged, batch)
        if self.mesh.size("cp") > 1:
            arranged, tokens = own_share(arranged, self.mesh)
            if self._routes:
                target["examples"] = target["examples"].of_tokens(tokens)
        inputs, sources, targets = arranged
        if self.chunked_logits:
            return inputs | self.fixed | {"next_tokens": (sources, targets)}, target
        is_narrowed = "logits_to_keep" in self.arguments and len(inputs["input_ids"]) == 1
        if is_narrowed:
            inputs["logits_to_keep"] = sources
        return inputs | self.fixed, target | {"sources": sources, "targets": targets, "is_narrowed": is_narrowed}

    def loss(self, output: Any, target: Mapping[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        loss, sums = self._cross_entropy(output, target), {"num_tokens": target["num_tokens"]}
        if "examples" not in target:
            return loss, sums
        side, figures = self.side_loss(target)
        return loss + side, sums | figures

    def side_loss(self, target: Mapping[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        """What the blocks that have just run add by themselves. A pipeline asks for it at each stage but the last."""
        return self.routing.outcome(target["examples"]) if "examples" in target else (torch.zeros(()), {})

    @property
    def _routes(self) -> bool:
        return self.model.training and self.routing.layer_count > 0

    def _cross_entropy(self, output: Any, target: Mapping[str, Any]) -> Tensor:
        if isinstance(output, SummedLoss):
            return output.value
        logits = getattr(output, "logits", output).flatten(0, 1)
        if not (target["is_narrowed"] and len(logits) == len(target["sources"])):
            logits = logits.index_select(0, target["sources"])
        return F.cross_entropy(logits.float(), target["targets"], reduction="sum")

    def from_means(self, means: Mapping[str, float]) -> dict[str, float]:
        """Further figures of a validation set."""
        return {"val_perplexity": math.exp(min(means["loss"], 700))}

    def split(self, batch: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """In halves, unless it is one example or has inputs of which it is not known how they follow the examples."""
        lengths = batch.get("example_lengths")
        tensors = {key: value for key, value in batch.items() if key != "example_lengths"}
        half = len(lengths or batch["labels"]) // 2
        if not half or not all(getattr(value, "shape", None) == batch["labels"].shape for value in tensors.values()):
            return [batch]
        if not lengths:
            return [{key: value[rows] for key, value in tensors.items()} for rows in (slice(half), slice(half, None))]
        seam = sum(lengths[:half])
        return [
            {key: value[:, tokens] for key, value in tensors.items()} | {"example_lengths": own}
            for tokens, own in ((slice(seam), lengths[:half]), (slice(seam, None), lengths[half:]))
        ]

    def working_bytes(self, tokens: int | None) -> int:
        """What the loss needs of memory that autograd does not see, for at most this many tokens."""
        head = self.probe.head if self.probe and self.chunked_logits else None
        return working_bytes(head, tokens, self.mesh.device) if head else 0

    def _arrange(self, given: dict[str, Any], labels: Tensor, lengths: list[int] | None) -> Arranged:
        is_shared_out = self.mesh.size("cp") > 1
        if is_shared_out and not (lengths and len(given) == 1):
            raise RecipeError("distributed.cp_size needs packed examples and no other input. Remove the collate_fn.")
        if not lengths:
            return layout.as_given(given, labels)
        examples = list(zip(given.pop("input_ids")[0].split(lengths), labels[0].split(lengths), strict=True))
        # Other inputs may run along the row, so then no token may move.
        if self.attention_per_example and not given:
            # An expert's load counts every token of every example.
            share = self.share_prefixes and not (self._routes or (self.model.training and self.has_dropout))
            device = CPU if is_shared_out else self.mesh.device
            return layout.segmented(examples, device, share, trim=self._has_fixed_rotation and not self._routes)
        if len(set(lengths)) == 1 < lengths[0] and self._has_fixed_rotation and not (given or self._routes):
            return layout.stacked(examples)
        arranged = layout.end_to_end(examples) if len(examples) > 1 and self._packs else layout.padded(examples)
        return arranged._replace(inputs=given | arranged.inputs)

    @cached_property
    def _can_pack(self) -> bool:
        return bool(self.probe and "position_ids" in self.arguments and not self.probe.objection_to(layout.end_to_end))

    @cached_property
    def _packs(self) -> bool:
        if not self._can_pack:
            name = type(self.model).__name__
            log.warning(f"{name} would let packed examples see each other, so they are padded instead.")
        return self._can_pack

    def _check_tokens(self, input_ids: Tensor, labels: Tensor) -> None:
        config = getattr(self.model, "config", None)
        head = self.probe.head if self.probe else None
        vocabulary = getattr(config, "vocab_size", None) or getattr(head, "out_features", None)
        if vocabulary and (highest := int(max(input_ids.max(), labels.max()))) >= vocabulary:
            raise RecipeError(
                f"The data has token {highest}, but the model knows only {vocabulary} tokens. "
                "Use the model's own tokenizer, or raise model.config.vocab_size for a model with random weights."
            )
        if (wrong := labels[(labels < 0) & (labels != NOT_TAUGHT)]).numel():
            raise RecipeError(f"The data has the label {int(wrong[0])}. Use {NOT_TAUGHT} where nothing is taught.")

    def _check_length(self, inputs: Mapping[str, Any], longest: int) -> None:
        config = getattr(self.model, "config", None)
        positions = getattr(config, "max_position_embeddings", None)
        used = int(inputs["position_ids"].max()) + 1 if "position_ids" in inputs else inputs["input_ids"].shape[1]
        if positions and 0 < positions < used and not getattr(config, "rope_parameters", None):
            raise RecipeError(
                f"An example has {longest} tokens, but the model has only {positions} positions. "
                f"Set max_length: {positions} on each data set, or that as its sequence_length."
            )


def _has_dropout(model: nn.Module) -> bool:
    """As a layer, or as a rate that a module passes to a function."""
    return any(
        type(rate) is float and rate > 0 and (re.search("drop|jitter", name) or isinstance(module, nn.Dropout))
        for module in model.modules()
        for name, rate in vars(module).items()
    )
