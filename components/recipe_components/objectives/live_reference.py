"""A reference that can be run at any step, for replies that nobody knows before they are sampled."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from recipe_components.lm.batches import TokenBatch
from recipe_components.models.modes import evaluation_mode
from recipe_components.models.placement import is_offloaded
from recipe_components.objectives.reference_scores import Reference
from recipe_engine import BaseRecipe, OptionError, WholeStep
from recipe_engine.mesh import local_part

NO_COPY_UNDER_SWAP = (
    "needs the model as it was before step 1, of which swap keeps no copy. Name it again as models.reference, with a "
    "swap of its own."
)
_GONE = (
    "needs the model as it was before step 1, and {source} no longer gives the weights that the run began with. "
    "Put that back."
)


class LiveReference(Reference):
    """Unless it is named or is the base under a new adapter, the host keeps the first values of the trained weights."""

    first_values: Sequence[tuple[Tensor, Tensor]] = ()

    def start(self, run: BaseRecipe) -> None:
        super().start(run)
        if self.is_at_hand:
            return
        trained = [own for own in self.policy.model.parameters() if own.requires_grad]
        if any(map(is_offloaded, trained)):
            raise OptionError("beta", NO_COPY_UNDER_SWAP)
        with self.as_before_step_1(run, _GONE):
            self.first_values = [(own, local_part(own).detach().to("cpu", copy=True)) for own in trained]

    @torch.no_grad()
    def token_logprobs(self, step: WholeStep, batches: Sequence[TokenBatch], temperature: float) -> list[list[Tensor]]:
        lm = self.named or self.policy
        with ExitStack() as stack:
            if not self.named:
                stack.enter_context(self.policy.built.adapter(None) if self.is_base else self._with_first_values())
            stack.enter_context(evaluation_mode(lm.model))
            return step.map(lambda batch: lm.token_logprobs(batch, temperature), batches)

    @contextmanager
    def _with_first_values(self) -> Iterator[None]:
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        """Go a weight at a time, so that there is never a third copy of the model."""
        for parameter, kept in self.first_values:
            in_use = (own := local_part(parameter)).to("cpu", copy=True)
            own.copy_(kept)
            kept.copy_(in_use)
