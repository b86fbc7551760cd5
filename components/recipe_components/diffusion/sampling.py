"""Draws a picture or a video with a denoiser, by Euler's steps."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from recipe_components.diffusion.clips import Prompt
from recipe_components.diffusion.encoders import Encoders
from recipe_components.diffusion.family import Embeddings, Family, Request
from recipe_components.diffusion.media import Bucket, write_media
from recipe_components.diffusion.preparation import Preparation
from recipe_components.diffusion.processes import Flow, shifted
from recipe_components.models.modes import evaluation_mode
from recipe_engine import Mesh, OptionError
from recipe_engine.out_of_memory import is_out_of_memory
from recipe_engine.rng import derive_seed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampler:
    """Its attributes are the options of `SampleImages`, and it refuses them by those names."""

    family: Family
    size: Bucket
    num_inference_steps: int
    guidance_scale: float
    negative_prompt: str
    shift: float | None

    def __post_init__(self) -> None:
        family, (frames, height, width) = self.family, self.size
        if family.why_no_samples:
            raise OptionError("", f"cannot draw with {type(family).__name__}: {family.why_no_samples}.")
        in_time, multiple = family.compression[0], family.compression[1] * family.patch
        for option, size in (("width", width), ("height", height)):
            if size % multiple:
                raise OptionError(option, f"must be a multiple of {multiple} for this model.")
        if limit := family.size_limit_passed(height, width):
            raise OptionError(
                "width", f"and height are {width} x {height}, and this model takes at most {limit}. Lower them."
            )
        if (frames - 1) % in_time or (frames > 1 and not family.frame_rate):
            raise OptionError("frames", "must be 1" + f", {in_time + 1} or so on" * (in_time > 1) + " for this model.")
        if family.source == "first_frame" and frames == 1:
            raise OptionError("frames", f"must be {in_time + 1} or more, since this model is given the first.")

    @property
    def levels(self) -> Tensor:
        scheduler, shift = self.family.scheduler_settings, 1.0
        if scheduler.get("use_dynamic_shifting"):
            tokens = self.family.tokens_in(self.family.latent_shape(*self.size))
            shift = self.family.shift_by_resolution(tokens, self.num_inference_steps)
        elif isinstance(self.family.process, Flow):
            shift = scheduler.get("shift", scheduler.get("flow_shift", 1))
        return shifted(torch.linspace(1, 0, self.num_inference_steps + 1)[:-1], self.shift or shift)

    def check_sources(self, prompts: int, sources: int) -> None:
        name = type(self.family).__name__
        if sources and not self.family.source:
            raise OptionError("sources", f"is for editing and image-to-video models, and {name} is neither. Remove it.")
        if sources != prompts and (sources or self.family.needs_source):
            raise OptionError("sources", f"must name a picture for each prompt, which {name} starts from.")

    def prompts_for(self, texts: Sequence[str], sources: Sequence[Path], cached: Preparation) -> list[Prompt]:
        """Pair each text with its source picture. Each is followed by the prompt that guidance steers away from."""
        self.check_sources(len(texts), len(sources))
        found = [cached.source_for_sample(path, self.size) for path in sources]
        return [
            Prompt(own, source) for text, source in zip_longest(texts, found) for own in (text, self.negative_prompt)
        ]

    @torch.no_grad()
    def denoise(
        self, model: nn.Module, mesh: Mesh, cached: Preparation, prompts: Sequence[Prompt], seed: int = 0
    ) -> list[Tensor]:
        """Return a latent for each pair of `prompts_for`. The nth is from the noise of the seed plus n."""
        with evaluation_mode(model), cached.encoders.other_denoiser() as other:
            low, high = self.family.noise_levels

            def predict(level: float, request: Request) -> Tensor:
                arguments = tree_map_only(Tensor, lambda item: item.to(mesh.device), self.family.arguments(request))
                with mesh.autocast():
                    denoiser = model if other is None or (low <= level and (level < high or high == 1)) else other
                    output = denoiser(**arguments, return_dict=False)
                return self.family.prediction(output[0], request.latents.shape).float().cpu()

            pairs = zip(prompts[::2], prompts[1::2], strict=True)
            return [self._one(predict, cached, *pair, number) for number, pair in enumerate(pairs, seed)]

    def _one(
        self, predict: Callable[[float, Request], Tensor], cached: Preparation, prompt: Prompt, away: Prompt, seed: int
    ) -> Tensor:
        generator = torch.Generator().manual_seed(derive_seed("sample", seed))
        noise = torch.randn(1, *self.family.latent_shape(*self.size), generator=generator)
        clean, geometry = torch.zeros_like(noise), torch.tensor([[self.size.height, self.size.width, 0, 0]])
        source = _as_batch(cached.encoded_source(prompt.source))
        text, negative = (_as_batch(cached.embeddings_of(own)) for own in (prompt, away))
        for level in self.levels.split(1):
            blend = self.family.process.blend(level)
            noisy, at_level = blend.input(clean, noise), partial(predict, float(level))
            request = Request(
                noisy, blend.timestep, text, self.guidance_scale, geometry, cached.media.frame_rate, source
            )
            prediction = at_level(request)
            if self.guidance_scale != 1 and not self.family.config.get("guidance_embeds"):
                prediction = at_level(request._replace(text=negative)).lerp(prediction, self.guidance_scale)
            clean, noise = blend.parts(noisy, prediction)
        if given := self.family.given_frames:
            clean[:, :, :given] = source["latents"]
        return clean[0]


def sampler_of(family: Family, options: Mapping[str, Any]) -> Sampler:
    size = Bucket(*(options[name] for name in Bucket._fields))
    others = ("num_inference_steps", "guidance_scale", "negative_prompt", "shift")
    return Sampler(family, size, *(options[name] for name in others))


def write_decoded(encoders: Encoders, latents: Mapping[Path, Tensor], frame_rate: float) -> list[Path]:
    """Decode each latent to a file with that stem. If memory runs out, try in tiles, and then on the CPU."""
    ways: dict[str, dict[str, bool]] = {"as usual": {}}
    if not encoders.tiles:
        ways["in tiles"] = {"tiles": True}
    if encoders.mesh.device.type != "cpu":
        ways["on the CPU"] = {"tiles": True, "on_cpu": True}
    for options, fallback in zip_longest(ways.values(), list(ways)[1:]):
        try:
            with encoders.with_vae(**options):
                return [write_media(encoders.decode(own), stem, frame_rate) for stem, own in latents.items()]
        except (MemoryError, RuntimeError) as error:
            if not (fallback and is_out_of_memory(error)):
                raise
            log.info(f"Memory ran out while the samples were decoded. Trying again {fallback}.")
    raise AssertionError("The last way returns or raises.")


def _as_batch(tensors: Embeddings) -> Embeddings:
    return {name: item[None] for name, item in tensors.items()}
