"""Ranks and alphas that differ between layers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from recipe_components.models.names import matches, select


@dataclass(frozen=True)
class Sizes:
    """Holds the recipe's patterns.

    Attributes:
        follows_rank: A layer with another rank has another alpha in proportion.
    """

    ranks: Mapping[str, int]
    alphas: Mapping[str, float]
    follows_rank: bool

    def spell_out(self, config: Any, names: Sequence[str], doubled: Collection[str]) -> None:
        """Give peft's config each layer that differs by its full name, since peft's patterns are not like ours."""
        for name in names:
            rank = _first_match(self.ranks, name) or config.r
            alpha = _first_match(self.alphas, name) or (2 * rank if self.follows_rank else config.lora_alpha)
            if name in doubled:  # Two adapters side by side, with the scale that each would have.
                rank, alpha = 2 * rank, alpha * (2**0.5 if config.use_rslora else 2)
            if rank != config.r:
                config.rank_pattern[name] = rank
            if alpha != config.lora_alpha:
                config.alpha_pattern[name] = alpha

    def check_used(self, adapted: Collection[str]) -> None:
        select(self.ranks, adapted, "rank_pattern")
        select(self.alphas, adapted, "alpha_pattern")


def _first_match(sizes: Mapping[str, Any], name: str) -> Any:
    return next((size for pattern, size in sizes.items() if matches(pattern, name)), None)
