"""What a cross-entropy is given of the label tokens, and what it returns."""

from typing import NamedTuple

from torch import Tensor


class Targets(NamedTuple):
    """The label tokens.

    Attributes:
        weights: The weight of each one's loss, unless all are 1.
        z_coefficient: The factor of the square of each one's log of the sum of exp(logits), which is added to its loss.
    """

    tokens: Tensor
    weights: Tensor | None = None
    z_coefficient: float = 0.0


class TokenLosses(NamedTuple):
    """The weighted sum that is to be differentiated. For the logs, each token's cross-entropy and z-loss."""

    total: Tensor
    cross_entropy: Tensor
    z_loss: Tensor


def weighted_sum(losses: Tensor, targets: Targets) -> Tensor:
    return (losses if targets.weights is None else losses * targets.weights).sum()
