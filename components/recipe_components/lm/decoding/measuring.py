"""Draws tokens for training, and notes how likely each was."""

import math
import random
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from recipe_components.lm.decoding.rows import Row
from recipe_components.lm.decoding.sampling import Sampler
from recipe_engine import TrainingError
from recipe_engine.mesh import sent_to
from recipe_engine.rng import derive_seed

_BRANCHES = 16


class MeasuringSampler(Sampler):
    """Notes each token's log-probability and entropy.

    A draw takes a few random numbers, where `multinomial` takes one for each token of the vocabulary. They are made on
    the host from the row's seed and the token's place, so they are the same on any device.
    """

    def choose(self, rows: Sequence[Row], logits: Tensor) -> list[int]:
        logprobs = (logits.float() / self.settings.temperature).log_softmax(-1)
        own = logprobs.exp()
        tokens = _drawn(rows, self._processed(rows, logits).softmax(-1) if self.follows_config else own)
        entropies = -own.mul_(logprobs).nansum(-1, keepdim=True)  # A token that is ruled out gives 0 times infinity.
        found = torch.cat([tokens.float(), logprobs.gather(1, tokens), entropies], 1).tolist()
        for row, (_, logprob, entropy) in zip(rows, found, strict=True):
            if math.isnan(logprob):
                raise TrainingError("The model's logits are not finite. Try a lower optimizer.lr or a wider precision.")
            row.measures.append((logprob, entropy))
        return [int(token) for token, _, _ in found]


def _drawn(rows: Sequence[Row], chances: Tensor) -> Tensor:
    """Go down a tree of sums, and return a column of tokens.

    In one running sum over the vocabulary, a rounding error would move thousands of borders between tokens, and so
    change a draw far more often.
    """
    levels: list[tuple[Tensor, int]] = []
    while chances.shape[1] > 1 or not levels:
        width, lacking = chances.shape[1], -chances.shape[1] % _BRANCHES
        children = (F.pad(chances, (0, lacking)) if lacking else chances).unflatten(1, (-1, _BRANCHES))
        levels.append((children, width))
        chances = children.sum(2)
    shares = sent_to(torch.tensor([_shares_for(row, len(levels)) for row in rows]), chances.device)
    places = torch.zeros_like(chances, dtype=torch.long)
    for (children, width), share in zip(reversed(levels), shares.split(1, 1), strict=True):
        sums = children.gather(1, places[..., None].expand(-1, 1, _BRANCHES))[:, 0].cumsum(1)
        places = (places * _BRANCHES + (sums < share * sums[:, -1:]).sum(1, keepdim=True)).clamp_(max=width - 1)
    return places


def _shares_for(row: Row, count: int) -> list[float]:
    """Return uniform numbers that are above 0 and at most 1, so that they pick no token of probability 0."""
    if row.seed is None:
        raise ValueError("logprobs need a seed for each prompt. Set the settings' seed.")
    draws = random.Random(derive_seed(row.seed, len(row.tokens)))
    return [1 - draws.random() for _ in range(count)]
