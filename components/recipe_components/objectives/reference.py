"""The base of the objectives that compare the model with a frozen reference."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from recipe_components.lm.batches import TokenBatch
from recipe_components.models.same_tokenizer import require_same_tokenizer
from recipe_components.objectives.reference_scores import Reference
from recipe_components.objectives.replies import InStep, ReplyObjective
from recipe_components.objectives.score_table import precompute
from recipe_components.traits import CLASSIFIER, DENOISER
from recipe_engine import BaseRecipe, OptionError, Recipe, WholeStep

log = logging.getLogger(__name__)


class ReferenceObjective(ReplyObjective):
    """The reference is `models.reference`, or else the model as it was before step 1, of which no copy is kept.

    With a new adapter, that is the same weights with the adapter off. Otherwise all that the run will ask of it is
    computed before step 1, cached, and kept in the checkpoints.

    Args:
        precompute_reference: Compute its scores before step 1 in any case. Later epochs then need no pass of it.
        options: Those of `ReplyObjective`.
    """

    uses_models = ("reference",)
    free_on_resume = (*ReplyObjective.free_on_resume, "precompute_reference")

    def __init__(
        self,
        recipe: Recipe,
        models: dict[str, nn.Module] | None = None,
        precompute_reference: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.reference = Reference.of(self.lm, recipe, models)
        if self.lm.arranger.is_noised:
            log.warning(
                "objective: the reference gets no noise on its embeddings, so the rewards are off by the model's."
            )
        self.precomputes = precompute_reference

    def batches_to_score(self, step: WholeStep) -> list[TokenBatch]:
        """Return all that `begin_step` will ask the reference about."""
        return list(step.batches)

    def on_start(self, run: BaseRecipe) -> None:
        self.reference.start(run)
        if self.precomputes or not self.reference.is_at_hand:
            precompute(self.reference, run, self.batches_to_score)

    def begin_step(self, step: WholeStep) -> Sequence[InStep]:
        items, scores = super().begin_step(step), self.reference.scores(step, step.batches)
        return [item._replace(reference=own) for item, own in zip(items, scores, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        return self.reference.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reference.load_state_dict(state)

    @staticmethod
    def check_models(options: Mapping[str, Any], recipe: Recipe, tokenizer: Any, data: Any) -> None:
        if "reference" in recipe.models:  # It is to score the very prompts that the model gets, in whatever template.
            require_same_tokenizer(recipe, "reference", tokenizer, with_template=False)

    @classmethod
    def check_options(cls, options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        yield from super().check_options(options, recipe)
        if recipe.axis_sizes["pp_size"] > 1 and "reference" not in recipe.models:
            problem = "takes the reference's scores from the model itself, which no rank of a pipeline can run alone"
            yield OptionError("", f"{problem}. Use dp_shard_size, or name the model again as models.reference.")
        yield from reference_problems(recipe)


def reference_problems(recipe: Recipe) -> Iterator[OptionError]:
    if (named := recipe.models.get("reference")) and any(map(named.provides, (CLASSIFIER, DENOISER))):
        yield OptionError("", "needs a causal language model as models.reference. Remove its _target_.")
