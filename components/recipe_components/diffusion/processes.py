"""How a clean latent and noise make a denoiser's input and its target. Both are linear in the two."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from recipe_components.diffusion.pipeline_files import library


class Blend(NamedTuple):
    """Holds each example's timestep as its scheduler counts, and the factors of its clean latent and its noise."""

    timestep: Tensor
    in_input: tuple[Tensor, Tensor]
    in_target: tuple[Tensor, Tensor]

    def input(self, clean: Tensor, noise: Tensor) -> Tensor:
        return _combined(self.in_input, clean, noise)

    def target(self, clean: Tensor, noise: Tensor) -> Tensor:
        return _combined(self.in_target, clean, noise)

    def parts(self, noisy: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor]:
        """The clean latent and the noise of which this would be the input and that the target."""
        (a, b), (p, q) = self.in_input, self.in_target
        scale = 1 / (a * q - b * p)
        return _combined((q * scale, -b * scale), noisy, prediction), _combined(
            (-p * scale, a * scale), noisy, prediction
        )


class Process(Protocol):
    def blend(self, levels: Tensor) -> Blend:
        """A level runs from 0, which is clean, to 1, which is noise."""


class Flow:
    """A straight line from the latent to the noise, whose direction is the target."""

    def blend(self, levels: Tensor) -> Blend:
        return Blend(1000 * levels, (1 - levels, levels), (-torch.ones_like(levels), torch.ones_like(levels)))


class Discrete:
    """DDPM's steps, with the noise or the velocity v as the target."""

    def __init__(self, scheduler: Mapping[str, Any]) -> None:
        self.signal = library().DDPMScheduler.from_config(dict(scheduler)).alphas_cumprod
        self.predicts_v = scheduler["prediction_type"] == "v_prediction"

    def blend(self, levels: Tensor) -> Blend:
        steps = (levels * len(self.signal)).long().clamp(max=len(self.signal) - 1)
        clean, noise = self.signal[steps].sqrt(), (1 - self.signal[steps]).sqrt()
        return Blend(steps, (clean, noise), (-noise, clean) if self.predicts_v else (0 * clean, torch.ones_like(noise)))


class Preconditioned:
    """EDM's scaling, with a noise of level / (1 - level) added. So logit-normal levels give its log-normal noise."""

    def __init__(self, scheduler: Mapping[str, Any]) -> None:
        self.spread = scheduler["sigma_data"]
        self.sign = -1 if scheduler["prediction_type"] == "v_prediction" else 1

    def blend(self, levels: Tensor) -> Blend:
        sigma = levels.logit(1e-6).exp()
        scale = (sigma**2 + self.spread**2).rsqrt()
        in_target = self.sign * scale * sigma / self.spread, -self.sign * scale * self.spread
        return Blend(sigma.log() / 4, (scale, scale * sigma), in_target)


def shifted(levels: Tensor, shift: float) -> Tensor:
    return shift * levels / (1 + (shift - 1) * levels)


def shift_for(tokens: int, scheduler: Mapping[str, Any]) -> float:
    """Return the shift, whose logarithm rises in a line with the number of tokens, as in Flux's sampling."""
    few, many = scheduler.get("base_image_seq_len", 256), scheduler.get("max_image_seq_len", 4096)
    low, high = scheduler.get("base_shift", 0.5), scheduler.get("max_shift", 1.15)
    return math.exp(low + (high - low) * (tokens - few) / (many - few))


def _combined(factors: tuple[Tensor, Tensor], first: Tensor, second: Tensor) -> Tensor:
    one, other = (factor.view(-1, *[1] * (first.ndim - 1)) for factor in factors)
    return one * first + other * second
