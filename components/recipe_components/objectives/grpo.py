"""Group relative policy optimization: learning from the rewards of the model's own samples."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from recipe_components.data.collating import packed
from recipe_components.data.examples import Outcome
from recipe_components.lm import LanguageModel
from recipe_components.lm.batches import TokenBatch, count_label_tokens, examples_of, halves, label_counts
from recipe_components.lm.language_model import Reading
from recipe_components.models.info import ModelInfo
from recipe_components.models.modes import turn_dropout_off
from recipe_components.objectives.advantages import Baseline, baselines_of
from recipe_components.objectives.live_reference import NO_COPY_UNDER_SWAP, LiveReference
from recipe_components.objectives.next_token import NextToken
from recipe_components.objectives.reference import ReferenceObjective, reference_problems
from recipe_components.traits import ADAPTER, REWARDED, ROLLOUTS, SWAPPED, WHOLE_STEPS
from recipe_engine import BaseRecipe, Callback, Mesh, NoEffect, OptionError, Recipe, RecipeError, WholeStep

log = logging.getLogger(__name__)

_DATASET = "recipe_components.data.PromptDataset"


class _InStep(NamedTuple):
    """What is left of a micro-batch without the replies that have no gradient.

    Attributes:
        tokens: The reply tokens of the whole micro-batch.
        scale: Turns a mean over all of the step's reply tokens into one over those that are not left out.
        sums: What is logged of the whole micro-batch.
    """

    batch: TokenBatch
    advantages: Sequence[float]
    tokens: int
    scale: float
    sums: Mapping[str, float]
    reference: Sequence[Tensor] = ()


class _Target(NamedTuple):
    """Each tensor has a number for each reply token."""

    reading: Reading
    advantages: Tensor
    drawn: Tensor
    is_fresh: bool
    reference: Tensor | None
    scale: float
    sums: Mapping[str, float]


class GRPO(Callback):
    """Make the replies likelier whose reward is above their group's mean, and the others less likely.

    A token's loss is -min(u A, clip(u) A), for its reply's advantage A, and for u its probability over that when it was
    drawn. A step's loss is the mean over its reply tokens. In validation it is the mean reward, negated.

    Args:
        epsilon: u is clipped at 1 less this, and at 1 plus this. It matters under `step_scheduler.updates_per_batch`.
        epsilon_high: Takes its place in the upper clip.
        delta: Never let u exceed this, even where the advantage is negative.
        scale_rewards: Divide an advantage by its group's standard deviation plus 1e-4.
        importance_sampling_level: With `sequence`, u is the geometric mean over the reply's tokens.
        beta: The weight of a KL penalty against `models.reference`, or else against the model as it was before step 1.
        mask_truncated_completions: Leave the replies that were cut off out of the loss. Their rewards still count in
            their group's mean.
        attention_per_example: As for `NextToken`.
        share_prefixes: Compute a group's prompt once, and whatever else examples begin with alike.
        chunked_logits: As for `NextToken`.
    """

    provides = (REWARDED,)
    needs: ClassVar = {WHOLE_STEPS: "use the default executor, or a subclass of it."}
    default_targets: ClassVar = {"dataset": _DATASET, "validation_dataset": _DATASET}
    free_on_resume, void_options = NextToken.free_on_resume, NextToken.void_options
    check_models = staticmethod(ReferenceObjective.check_models)

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        recipe: Recipe,
        models: dict[str, nn.Module] | None = None,
        epsilon: Annotated[float, Field(gt=0, le=1)] = 0.2,
        epsilon_high: PositiveFloat | None = None,
        delta: Annotated[float, Field(gt=1)] | None = None,
        scale_rewards: bool = True,
        importance_sampling_level: Literal["token", "sequence"] = "token",
        beta: NonNegativeFloat = 0.0,
        mask_truncated_completions: bool = False,
        attention_per_example: bool = True,
        share_prefixes: bool = True,
        chunked_logits: bool = True,
    ) -> None:
        turn_dropout_off(model)  # Or the loss would not see the model that drew the replies.
        self.lm = LanguageModel(model, mesh, attention_per_example, share_prefixes, chunked_logits)
        self.lm.require_causal()
        if self.lm.arranger.is_noised:
            raise OptionError(
                "", "must see the model that drew the replies, so its embeddings can have no noise. Remove NEFTune."
            )
        if getattr(ModelInfo(model).config, "output_router_logits", False):
            log.warning(
                "objective: GRPO adds no loss that evens out the experts' load, though the config asks for one."
            )
        self.attention_per_example = self.lm.arranger.is_unpadded
        self.lowest, self.highest, self.delta = 1 - epsilon, 1 + (epsilon_high or epsilon), delta
        self.scales_rewards, self.is_by_sequence = scale_rewards, importance_sampling_level == "sequence"
        self.beta, self.leaves_out_cut = beta, mask_truncated_completions
        self.reference = LiveReference.of(self.lm, recipe, models)

    def on_start(self, run: BaseRecipe) -> None:
        if self.beta:
            self.reference.start(run)

    def begin_step(self, step: WholeStep) -> Sequence[_InStep]:
        own = [
            (outcome, length)
            for batch in step.counted(step.batches)
            for outcome, length in zip(_outcomes_in(batch), label_counts(batch).tolist(), strict=True)
        ]
        sizes = [(length, self._counts(outcome), outcome["reward"]) for outcome, length in own]
        lengths, are_counted, rewards = zip(*(row for rows in step.gather(sizes).values() for row in rows), strict=True)
        if not (self.lm.model.training or step.is_trial):
            mean = math.nan if set(rewards) == {None} else Baseline.of(rewards).mean
            return [self._idle(batch, {"loss": -mean * count_label_tokens(batch)}) for batch in step.batches]
        scale = sum(lengths) / max(sum(size for size, counts in zip(lengths, are_counted, strict=True) if counts), 1)
        baselines = baselines_of(outcome for outcome, _ in own)
        items = [
            self._with_gradient(batch, baselines, scale) if is_counted else self._idle(batch, {})
            for batch, is_counted in zip(step.batches, step.are_counted, strict=True)
        ]
        if not self.beta:
            return items
        found = self.reference.token_logprobs(step, [item.batch for item in items], _temperature_of(step.batches[0]))
        return [item._replace(reference=logprobs) for item, logprobs in zip(items, found, strict=True)]

    def _counts(self, outcome: Outcome) -> bool:
        return not (self.leaves_out_cut and outcome["is_cut"])

    def _with_gradient(self, batch: TokenBatch, baselines: Mapping[int, Baseline], scale: float) -> _InStep:
        """A reply with no advantage, as in a group that ties, need not go through the model."""
        kept = [
            (example, outcome, advantage)
            for example, outcome in zip(examples_of(batch), _outcomes_in(batch), strict=True)
            for advantage in [baselines[outcome["group"]].advantage(outcome["reward"], self.scales_rewards)]
            if self._counts(outcome) and (advantage or self.beta)
        ]
        if not kept:
            return self._idle(batch, {})
        examples, outcomes, advantages = zip(*kept, strict=True)
        own = packed(examples) | {"example_outcomes": list(outcomes)}
        return _InStep(own, advantages, count_label_tokens(batch), scale, {"num_tokens": batch["input_ids"].numel()})

    def _idle(self, batch: TokenBatch, sums: Mapping[str, float]) -> _InStep:
        """Pass two tokens that count for nothing, since ranks work in step and the optimizer expects a gradient."""
        outcome = _outcomes_in(batch)[0] | {"logprobs": [0.0], "is_fresh": True}
        own = packed([{"input_ids": batch["input_ids"][0, :2]}]) | {"example_outcomes": [outcome]}
        return _InStep(own, [0.0], count_label_tokens(batch), 0.0, {"num_tokens": batch["input_ids"].numel(), **sums})

    def count(self, batch: Any) -> int:
        return batch.tokens if isinstance(batch, _InStep) else count_label_tokens(batch)

    def split(self, batch: Any) -> list[Any]:
        if not isinstance(batch, _InStep):
            return halves(batch)
        if len(parts := halves(batch.batch)) == 1:
            return [batch]
        half = len(parts[0]["example_lengths"])
        return [
            batch._replace(batch=parts[0], advantages=batch.advantages[:half], reference=batch.reference[:half]),
            _InStep(parts[1], batch.advantages[half:], 0, batch.scale, {}, batch.reference[half:]),
        ]

    def prepare(self, batch: Any) -> tuple[dict[str, Any], _Target]:
        if not isinstance(batch, _InStep):
            (batch,) = self.begin_step(WholeStep([batch]))
        inputs, reading = self.lm.request_logprobs(batch.batch, _temperature_of(batch.batch))
        outcomes = _outcomes_in(batch.batch)
        advantages = torch.tensor(batch.advantages).repeat_interleave(torch.tensor(reading.counts))
        drawn = torch.tensor([logprob for own in outcomes for logprob in own["logprobs"]])
        reference = torch.cat(list(batch.reference)) if batch.reference else None
        is_fresh = all(own["is_fresh"] for own in outcomes)
        return inputs, _Target(reading, advantages, drawn, is_fresh, reference, batch.scale, batch.sums)

    def loss(self, output: Any, target: _Target) -> tuple[Tensor, dict[str, Any]]:
        logprobs, advantages = torch.cat(self.lm.by_example(output, target.reading)), target.advantages
        # With the weights that drew a reply, u is 1, whatever the sampler's own rounding has made of it.
        changes = logprobs - (logprobs.detach() if target.is_fresh else target.drawn)
        if self.is_by_sequence:
            changes = torch.cat([own.mean().expand_as(own) for own in changes.split(list(target.reading.counts))])
        ratios = changes.exp()
        unclipped = ratios if self.delta is None else ratios.clamp(max=self.delta)
        losses = -torch.minimum(unclipped * advantages, ratios.clamp(self.lowest, self.highest) * advantages)
        means = {"policy/clipped": (losses != -(ratios * advantages)).sum()}
        if target.reference is not None:
            gaps = target.reference - logprobs
            penalties = gaps.exp() - gaps - 1
            losses, means["policy/kl"] = losses + self.beta * penalties, penalties.sum()
        sums = {name: own * target.scale for name, own in means.items()} if self.lm.model.training else {}
        if target.is_fresh and target.scale:
            gap = (logprobs - target.drawn).abs().sum()
            sums |= {"sampling/logprob_gap": gap, "sampling/num_label_tokens": torch.tensor(len(logprobs))}
        return losses.sum() * target.scale, sums | dict(target.sums)

    def working_bytes(self, tokens: int | None) -> int:
        return self.lm.working_bytes(tokens)

    def state_dict(self) -> dict[str, Any]:
        return self.reference.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reference.load_state_dict(state)

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        if not (recipe.provides(ROLLOUTS) or recipe.is_stored):
            yield OptionError("", "learns from the model's own samples. Add `rollouts`, with its `rewards`.")
        yield from reference_problems(recipe)
        is_named = "reference" in recipe.models
        if is_named and not options["beta"]:
            yield NoEffect("beta", "is 0, so models.reference has no effect. Raise it, or remove that.")
        if options["beta"] and recipe.provides(SWAPPED) and not (is_named or recipe.provides(ADAPTER)):
            yield OptionError("beta", NO_COPY_UNDER_SWAP)
        if recipe.options_of(ADAPTER).get("dropout"):
            yield NoEffect("", "turns the adapter's dropout off, to see the model that drew the replies. Remove that.")


def _outcomes_in(batch: TokenBatch) -> list[Outcome]:
    if "example_outcomes" not in batch:
        raise RecipeError("objective: GRPO needs batches with example_outcomes. Have `rollouts` make them by batch_of.")
    return batch["example_outcomes"]


def _temperature_of(batch: TokenBatch) -> float:
    return _outcomes_in(batch)[0]["temperature"]
