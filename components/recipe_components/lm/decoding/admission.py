"""Decides which of the waiting rows join a continuous batch."""

import logging
from collections.abc import Sequence
from typing import Protocol, runtime_checkable
from weakref import WeakSet

from torch import nn

from recipe_components.lm.decoding.calling import CachedModel
from recipe_components.lm.decoding.continuous import ContinuousBatch
from recipe_components.lm.decoding.prefill import Prefill
from recipe_components.lm.decoding.rows import Row
from recipe_components.lm.decoding.static import longest_independent
from recipe_components.lm.decoding.suitability import Finding, takes_media_once
from recipe_components.models.device_memory import untaken_bytes
from recipe_components.models.info import text_config

log = logging.getLogger(__name__)

# Rows join once this share of the batch is free, so that they can share their calls and each read of a swapped block.
_FREE_SHARE = 1 / 8
# On a CPU, attention to the padding takes as long as to a token. Up to this many cost less than a smaller batch would.
_HARMLESS_PADDING = 32768
# The logits in fp32, and the copies that their processors make.
_BYTES_PER_LOGIT = 16

# Training may sample at every step, and once is enough to be told.
_short_of_memory: WeakSet[nn.Module] = WeakSet()


@runtime_checkable
class HoldsMemoryBudget(Protocol):
    """A transform that keeps the process within some amount of memory."""

    def spare_bytes(self) -> int | None:
        """Return how much more may be taken now, or None if there is no budget."""


class Admission:
    """Keeps the KV cache within half of the free memory. The rest is for new prompts, and for copying the cache."""

    def __init__(self, model: CachedModel, finding: Finding, most_rows: int) -> None:
        self.model, self.row_size, self.most_rows = model, finding.row_size, most_rows
        self.batch = ContinuousBatch(Prefill(model, finding.shares_prefixes), most_rows)
        self.longest = longest_independent(model.model)
        self.logits_bytes = _BYTES_PER_LOGIT * getattr(text_config(model.model), "vocab_size", 0)
        self.room = _free_bytes(model) // 2

    def suits(self, row: Row) -> bool:
        is_usual = not row.media or takes_media_once(self.model.model, row)
        return is_usual and row.room > 0 and row.greatest_length <= self.longest

    def next_rows(self, waiting: Sequence[Row]) -> list[Row]:
        """Return the first few that suit, if they are to join now. An empty batch takes one at least."""
        rows, joining, waiting = self.batch.rows, list[Row](), list(filter(self.suits, waiting))
        for row in waiting[: self.most_rows - len(rows)]:
            if (rows or joining) and not self._go_together([*rows, *joining, row]):
                break
            joining.append(row)
        is_worthwhile = len(joining) >= min(int(_FREE_SHARE * (len(rows) + len(joining))), len(waiting))
        return joining if is_worthwhile else []

    def _go_together(self, rows: Sequence[Row]) -> bool:
        """The cache gives each row as many columns as the longest has."""
        each = self.row_size.at(max(row.greatest_length for row in rows)) + self.logits_bytes
        if len(rows) * each + sum(row.media_bytes for row in rows) > self.room:
            if self.model.model not in _short_of_memory:
                log.info(
                    f"generation: there is memory for about {len(rows) - 1} of these rows at a time. Other batches "
                    "round otherwise, which in 16 bits changes some replies. For the same ones with any memory, set a "
                    "batch size that fits."
                )
            _short_of_memory.add(self.model.model)
            return False
        tokens = sum(row.length for row in rows)
        padding = len(rows) * max(row.length for row in rows) - tokens
        return self.model.mesh.device.type != "cpu" or padding <= max(tokens, _HARMLESS_PADDING)


def _free_bytes(model: CachedModel) -> int:
    budgets = (own.spare_bytes() for own in model.built.transforms.values() if isinstance(own, HoldsMemoryBudget))
    free = min([untaken_bytes(model.mesh), *(own for own in budgets if own is not None)])
    return min(model.mesh.ranks.gather(free)) if model.mesh.splits_model else free
