"""Continuous batching: rows join and leave between one token and the next."""

from collections.abc import Sequence

import torch
from torch import Tensor

from recipe_components.lm.decoding.prefill import Prefill
from recipe_components.lm.decoding.rows import Row


class ContinuousBatch:
    """The cache has all of each row's tokens but the last."""

    def __init__(self, prefill: Prefill, most_rows: int) -> None:
        self.prefill, self.model, self.most_rows = prefill, prefill.model, most_rows
        self.rows: list[Row] = []
        self.cache = self.model.new_cache(most_rows)

    def admit(self, rows: Sequence[Row], upcoming: Sequence[Row] = ()) -> None:
        for pasts in self.prefill.rounds(rows, upcoming):
            self.cache.add(list(pasts.values()))
            self.rows += pasts
            pasts.clear()  # Or they would last through the next round.

    def next_logits(self) -> Tensor:
        """Return those of each row's next token, which must be added to the row before the next call."""
        tokens = torch.tensor([(row.tokens or row.prompt)[-1:] for row in self.rows])
        positions, width = torch.tensor(self.cache.lengths)[:, None], max(self.cache.lengths)
        is_padded = min(self.cache.lengths) < width and self.cache.has_attention
        others = {"attention_mask": _padding_mask(positions, width)} if is_padded else {}
        with self.model.with_cpu_kernels():
            return self.model(self.cache, tokens, positions, others)

    def release(self, row: Row) -> None:
        place = self.rows.index(row)
        self.rows[place] = self.rows[-1]
        del self.rows[-1]
        if self.rows:
            self.cache.remove(place)
        else:
            self.cache = self.model.new_cache(self.most_rows)


def _padding_mask(lengths: Tensor, width: int) -> Tensor:
    return (torch.arange(width + 1) >= width - lengths).long()
