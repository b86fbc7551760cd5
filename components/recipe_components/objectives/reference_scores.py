"""Gives the reference's log-probability of each reply, with no second copy of the model unless the recipe names one."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from recipe_components.lm import LanguageModel
from recipe_components.lm.batches import TokenBatch, lengths_of
from recipe_components.models.identity import frozen_identity
from recipe_components.models.modes import evaluation_mode
from recipe_components.objectives.replies import summed
from recipe_engine import BaseRecipe, OptionError, Recipe, TrainingError, WholeStep
from recipe_engine.abilities import RecallsFirstWeights


class Start(NamedTuple):
    """What is noted of the model before step 1.

    Attributes:
        is_base: Its adapter changed nothing, so with the adapter off it is the reference.
        started_from: The checkpointer's note of where its weights came from.
    """

    is_base: bool
    checksum: int
    started_from: str | None


class Reference:
    """Finds the scores in its table if it has one, and otherwise runs the reference.

    Attributes:
        named: `models.reference`.
        identity: That of `models.reference`, as text. A table that another has filled is not used.
        table: The scores that were computed beforehand, by `keys_of` their examples.
    """

    def __init__(self, policy: LanguageModel, named: LanguageModel | None, identity: str | None) -> None:
        self.policy, self.named, self.identity = policy, named, identity
        self.first: Start | None = None
        self.table: dict[int, float] = {}
        self.uses_table = False
        self.of_validation: dict[tuple[int, ...], list[Tensor]] = {}

    @classmethod
    def of(cls, policy: LanguageModel, recipe: Recipe, models: Mapping[str, nn.Module] | None) -> Self:
        if (named := (models or {}).get("reference")) is None:
            return cls(policy, None, None)
        return cls(policy, LanguageModel(named), json.dumps(frozen_identity(recipe.models["reference"]), default=str))

    @property
    def is_base(self) -> bool:
        return bool(self.first and self.first.is_base)

    @property
    def is_at_hand(self) -> bool:
        """Whether it can be run at any step."""
        return bool(self.named or self.is_base)

    def start(self, run: BaseRecipe) -> None:
        """Look at the model only now, since a checkpoint may have given it other weights to start from."""
        if run.step == 0:
            self.table = {}
            built, saver = self.policy.built, run.checkpointer
            source = saver.started_from if isinstance(saver, RecallsFirstWeights) else None
            self.first = Start(run.mesh.ranks.all(built.has_blank_adapter()), built.checksum(run.mesh), source)
        elif not (self.first or self.named):
            raise OptionError(
                "",
                f"takes over at step {run.step} from another objective, so it has no model from before step 1. "
                "Set checkpoint.restore: weights, to start at step 0, or name models.reference.",
            )

    @contextmanager
    def as_before_step_1(self, run: BaseRecipe, complaint: str) -> Iterator[None]:
        """Once training has moved the model, give it its first weights back for as long as they are needed.

        Args:
            complaint: The refusal if they are gone, in which `{source}` stands for where they were.
        """
        if self.is_at_hand or not run.step:
            yield
            return
        first, saver = self.first, run.checkpointer
        if first and isinstance(saver, RecallsFirstWeights):
            with saver.first_weights(run, first.started_from):
                if self.policy.built.checksum(run.mesh) == first.checksum:
                    yield
                    return
        is_saved = first and first.started_from is not None
        source = f"the checkpoint {first.started_from}".strip() if first and is_saved else "its base"
        raise OptionError("", complaint.format(source=source))

    def scores(self, step: WholeStep, batches: Sequence[TokenBatch]) -> list[Tensor]:
        if self.uses_table and not step.is_trial:
            return [self._looked_up(batch) for batch in batches]
        if self.policy.model.training or step.is_trial:
            return self.computed(step, batches)
        keys = tuple(key for batch in batches for key in (*keys_of(batch), 0))
        if not all(step.gather(keys in self.of_validation).values()):
            self.of_validation[keys] = self.computed(step, batches)
        return self.of_validation[keys]

    def computed(self, step: WholeStep, batches: Sequence[TokenBatch]) -> list[Tensor]:
        """Run the reference if it is at hand, and otherwise the model as it is."""
        with ExitStack() as stack:
            if self.is_base and not self.named:
                stack.enter_context(self.policy.built.adapter(None))
            return scores_of(self.named or self.policy, step, batches)

    def _looked_up(self, batch: TokenBatch) -> Tensor:
        try:
            return torch.tensor([self.table[key] for key in keys_of(batch)])
        except KeyError:
            raise TrainingError(
                "objective: an example has come that was not there when the reference's scores were computed. For data "
                "that changes as it is read, name the model as models.reference, and remove precompute_reference."
            ) from None

    def state_dict(self) -> dict[str, Any]:
        table = {"keys": np.fromiter(self.table, np.int64), "scores": np.fromiter(self.table.values(), np.float32)}
        return {"first": self.first and list(self.first), "identity": self.identity} | (table if self.table else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.first, self.table = Start(*state["first"]) if state["first"] else None, {}
        if "keys" in state and state["identity"] == self.identity:
            self.table = dict(zip(state["keys"].tolist(), state["scores"].tolist(), strict=True))


def scores_of(lm: LanguageModel, step: WholeStep, batches: Sequence[TokenBatch]) -> list[Tensor]:
    with torch.no_grad(), evaluation_mode(lm.model):
        return step.map(lambda batch: summed(lm.token_logprobs(batch)), batches)


def keys_of(batch: TokenBatch) -> list[int]:
    """Hash each example's tokens and labels to 63 bits."""
    both = torch.stack([batch["input_ids"][0], batch["labels"][0]], 1)
    return [xxhash.xxh3_64_intdigest(own.numpy().data) >> 1 for own in both.split(lengths_of(batch))]
