"""The loss of a causal language model."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from recipe_components.data.examples import LOSS_WEIGHTS
from recipe_components.models.parts import text_config
from recipe_components.objectives.arranging import Arranger
from recipe_components.objectives.batches import (
    TokenBatch,
    check_length,
    check_tokens,
    count_taught,
    halves,
    lengths_of,
)
from recipe_components.objectives.chunked_loss import (
    Targets,
    TokenLosses,
    losses_from_logits,
    weighted_sum,
    working_bytes,
)
from recipe_components.objectives.context import own_share
from recipe_components.objectives.head import LossInHead
from recipe_components.objectives.origins import counts_in, origins_in
from recipe_components.objectives.probe import Probe
from recipe_components.objectives.routing import Routing, examples_in
from recipe_components.parallel.rules import SHARED_TOKENS
from recipe_engine.config.spec import Recipe
from recipe_engine.mesh import Mesh


class NextToken:
    """Cross-entropy of each taught token, given the tokens before it.

    A batch has `input_ids` and `labels` of one shape, unshifted, with -100 where nothing is taught. If it has
    `example_lengths`, its one row is several examples end to end. If it has `highest_token`, every
    token is taught and none is higher, so its values need not be read. Any key of your own goes to the model.

    Each shortcut below is first tried on a few tokens, and is left out where it would change the result.

    Args:
        attention_per_example: Attend within each example, with no mask the size of the row. It gives way to a
            `model.attn_implementation` that the recipe names.
        share_prefixes: Compute once what the examples of a micro-batch begin with alike. It needs
            `attention_per_example`, and is not used in training if the model has dropout.
        chunked_logits: Make logits for taught tokens only, a bounded number at a time.
        aux_loss_coef: For a mixture of experts, the weight of the loss that evens out their load in training. By
            default the config's `router_aux_loss_coef` if it sets `output_router_logits`, and otherwise 0.
        z_loss_coef: In training, add this times the square of log Σ exp(logits) to each token's loss, which keeps the
            logits from drifting. It is logged as `loss/z_loss`, and is no part of `loss`.
    """

    provides = (SHARED_TOKENS, LOSS_WEIGHTS)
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
        z_loss_coef: NonNegativeFloat = 0.0,
    ) -> None:
        self.model = model
        self.mesh = mesh
        self.z_loss_coef = z_loss_coef
        self.arguments = inspect.signature(model.forward).parameters
        # With its cache on, a transformers model lets packed examples see each other.
        has_cache = "use_cache" in self.arguments or (
            "kwargs" in self.arguments and hasattr(text_config(model), "use_cache")
        )
        self.fixed: dict[str, Any] = {"use_cache": False} if has_cache else {}
        self.routing = Routing(model, mesh, aux_loss_coef)
        if getattr(getattr(model, "config", None), "output_router_logits", False):
            self.fixed["output_router_logits"] = False
        self.probe = Probe(model, mesh, self.fixed) if hasattr(model, "get_input_embeddings") else None
        self.chunked_logits = chunked_logits and self.probe is not None and self.probe.finds_head_plain()
        per_example = attention_per_example and not recipe.specs["model"].options.get("attn_implementation")
        probe = self.probe if "position_ids" in self.arguments else None
        self.arranger = Arranger(model, mesh, probe, per_example, share_prefixes)
        self.attention_per_example, self.share_prefixes = (
            self.arranger.attention_per_example,
            self.arranger.share_prefixes,
        )
        if self.chunked_logits and self.probe and self.probe.squash:
            LossInHead(model, self.probe.squash)

    def count(self, batch: TokenBatch) -> int:
        return count_taught(batch)

    def split(self, batch: TokenBatch) -> list[TokenBatch]:
        return halves(batch)

    def prepare(self, batch: TokenBatch) -> tuple[dict[str, Any], dict[str, Any]]:
        config, head = text_config(self.model), self.probe.head if self.probe else None
        check_tokens(batch, getattr(config, "vocab_size", None) or getattr(head, "out_features", None))
        # An expert's load counts every token of every example.
        arranged = self.arranger.arranged(batch, keeps_tokens=self._routes)
        check_length(arranged.inputs, max(lengths_of(batch)), config)
        target: dict[str, Any] = {"counts": {} if self.mesh.index("cp") else counts_in(batch, arranged)}
        if self._routes:
            target["examples"] = examples_in(arranged, batch)
        if self.mesh.size("cp") > 1:
            arranged, tokens = own_share(arranged, self.mesh)
            if self._routes:
                target["examples"] = target["examples"].of_tokens(tokens)
        inputs, sources, origins = arranged.inputs | self.fixed, arranged.sources, origins_in(batch, arranged)
        targets = Targets(
            arranged.targets,
            origins.weights if origins and self.model.training else None,
            self.z_loss_coef * self.model.training,
        )
        target |= {"origins": origins, "targets": targets}
        if self.chunked_logits:
            return inputs | {"next_tokens": (sources, targets)}, target
        is_narrowed = "logits_to_keep" in self.arguments and len(inputs["input_ids"]) == 1
        if is_narrowed:
            inputs["logits_to_keep"] = sources
        return inputs, target | {"sources": sources, "is_narrowed": is_narrowed}

    def loss(self, output: Any, target: Mapping[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        targets, losses = target["targets"], self._token_losses(output, target)
        side, sums = self.side_loss(target)
        sums |= target["counts"] | (target["origins"].summed(losses.cross_entropy) if target["origins"] else {})
        if targets.z_coefficient:
            sums["loss"] = weighted_sum(losses.cross_entropy, targets) + side
            sums["loss/z_loss"] = weighted_sum(losses.z_loss, targets)
        return losses.total + side, sums

    def side_loss(self, target: Mapping[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        """What the blocks that have just run add by themselves. A pipeline asks for it at each stage but the last."""
        return self.routing.outcome(target["examples"]) if "examples" in target else (torch.zeros(()), {})

    @property
    def _routes(self) -> bool:
        return self.model.training and self.routing.layer_count > 0

    def _token_losses(self, output: Any, target: Mapping[str, Any]) -> TokenLosses:
        if isinstance(output, TokenLosses):
            return output
        logits = getattr(output, "logits", output).flatten(0, 1)
        if not (target["is_narrowed"] and len(logits) == len(target["sources"])):
            logits = logits.index_select(0, target["sources"])
        return losses_from_logits(logits.float(), target["targets"])

    def from_means(self, means: Mapping[str, float]) -> dict[str, float]:
        """Further figures of a validation set."""
        return {"val_perplexity": math.exp(min(means["loss"], 700))}

    def working_bytes(self, tokens: int | None) -> int:
        """What the loss needs of memory that autograd does not see, for at most this many tokens."""
        head = self.probe.head if self.probe and self.chunked_logits else None
        return working_bytes(head, tokens, self.mesh.device) if head else 0
