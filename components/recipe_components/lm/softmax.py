"""The softmax's part of the tiled loss: what is done to one tile of logits, between the head's matmuls."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recipe_components.kernels.fusion import Fused, can_fuse, is_worth_fusing
from recipe_components.trials import Trial, drawn


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output."""

    scale: float = 1.0
    cap: float | None = None

    def in_place(self, logits: Tensor) -> Tensor:
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def at_temperature(self, temperature: float) -> "LogitTransform":
        """Return the one whose logits are these divided by the temperature."""
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)

    def slope(self, transformed: Tensor) -> Tensor | float:
        return self.scale * (1 - (transformed / self.cap).square()) if self.cap else self.scale


class TokenRows(NamedTuple):
    """What the gradient needs to know of each label token, once all tiles have been scored.

    Attributes:
        log_sum: A column, as the others are: the log of the sum of exp(logits) over the whole vocabulary.
        z_factor: What z-loss multiplies the probabilities by, if there is one.
    """

    tokens: Tensor
    log_sum: Tensor
    z_factor: Tensor | None
    weights: Tensor | None


@dataclass(frozen=True)
class Softmax:
    """Works in place, on a tile in fp32. `start` is the token of a tile's first column."""

    transform: LogitTransform

    def kept(self, raw: Tensor) -> Tensor:
        """Turn the head's output into what the other two methods take."""
        return self.transform.in_place(raw.float())

    def scores(self, logits: Tensor, tokens: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Return each row's log-sum-exp over the tile, and its label's logit, or 0 if that is in another tile."""
        columns, is_here = columns_in(logits, tokens[:, None], start)
        return logits.logsumexp(1, keepdim=True), logits.gather(1, columns).where(is_here, 0)

    def gradient(self, logits: Tensor, rows: TokenRows, start: int) -> Tensor:
        """Return the loss's gradient for the head's output. The logits are used up."""
        columns, is_here = columns_in(logits, rows.tokens[:, None], start)
        slope = self.transform.slope(logits)
        to_logits = logits.sub_(rows.log_sum).exp_()
        if rows.z_factor is not None:
            to_logits *= rows.z_factor
        to_logits.scatter_add_(1, columns, -is_here.float())
        if rows.weights is not None:
            to_logits *= rows.weights
        return to_logits if self.transform == LogitTransform() else to_logits.mul_(slope)


def columns_in(logits: Tensor, tokens: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """Return the column of each of a row's tokens, or 0 for one in another tile, and whether it is in this one."""
    columns = tokens - start
    is_here = (columns >= 0) & (columns < logits.shape[1])
    return columns * is_here, is_here


class FusedSoftmax(Softmax):
    """Keeps a tile in the head's own type, and reads it in one kernel for the scores and one for the gradient."""

    def kept(self, raw: Tensor) -> Tensor:
        return raw

    def scores(self, logits: Tensor, tokens: Tensor, start: int) -> tuple[Tensor, Tensor]:
        return _fused_scores(logits, tokens - start, self.transform)

    def gradient(self, logits: Tensor, rows: TokenRows, start: int) -> Tensor:
        return _fused_gradient(logits, rows.tokens - start, *rows[1:], self.transform)


@Fused
def _fused_scores(raw: Tensor, columns: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor]:
    logits = transform.in_place(raw.to(torch.float32, copy=True))
    return logits.logsumexp(1, keepdim=True), logits.where(_is_label(raw, columns), 0).sum(1, keepdim=True)


@Fused
def _fused_gradient(
    raw: Tensor, columns: Tensor, log_sum: Tensor, z_factor: Any, weights: Any, transform: LogitTransform
) -> Tensor:
    logits = transform.in_place(raw.to(torch.float32, copy=True))
    to_logits = (logits - log_sum).exp() * (1 if z_factor is None else z_factor) - _is_label(raw, columns).float()
    return (to_logits * (1 if weights is None else weights) * transform.slope(logits)).to(raw.dtype)


def _is_label(raw: Tensor, columns: Tensor) -> Tensor:
    return torch.arange(raw.shape[1], device=raw.device) == columns[:, None]


@torch.no_grad()
def _tried(softmax: Softmax, raw: Tensor, tokens: Tensor) -> list[Tensor]:
    logits = softmax.kept(raw)
    log_sum, picked = softmax.scores(logits, tokens, 100)
    return [log_sum, picked, softmax.gradient(logits, TokenRows(tokens, log_sum, None, None), 100)]


def _trial_inputs(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    return [4 * drawn([(300, 16384)], device, dtype)[0], torch.arange(0, 300 * 60, 60, device=device)]


CROSS_ENTROPY = Trial(
    "the fused cross-entropy",
    lambda *inputs: _tried(FusedSoftmax(LogitTransform()), *inputs),
    lambda *inputs: _tried(Softmax(LogitTransform()), *inputs),
    _trial_inputs,
    can_fuse,
)


def softmax_for(hidden: Tensor, vocabulary: int, transform: LogitTransform) -> Softmax:
    # A single row would need kernels of its own.
    is_fused = len(hidden) > 1 and is_worth_fusing(hidden, CROSS_ENTROPY, len(hidden) * vocabulary)
    return (FusedSoftmax if is_fused else Softmax)(transform)
