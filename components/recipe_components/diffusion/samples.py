"""Draws with the model as it trains."""

import logging
from collections.abc import Mapping
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.utils._pytree import tree_map_only

from recipe_components.diffusion.family import Family, Request
from recipe_components.diffusion.media import write_media
from recipe_components.diffusion.processes import Flow, shift_for, shifted
from recipe_components.loggers.samples import publish
from recipe_components.traits import LATENTS
from recipe_engine import BaseRecipe, Callback, OptionError, Sample, Void
from recipe_engine.errors import first_line
from recipe_engine.out_of_memory import is_out_of_memory
from recipe_engine.rng import derive_seed

log = logging.getLogger(__name__)


class SampleImages(Callback):
    """Write samples/step_N_K.png or .mp4 for each prompt: at the start, at an interval and at the end.

    It takes Euler's steps, from the same noise each time.

    Args:
        prompts: They are encoded with the data, as they are: without its `caption_prefix`.
        every: The steps between samples.
        width: In pixels.
        height: In pixels.
        frames: For a video.
        num_inference_steps: Of the denoising.
        guidance_scale: The input of a model that takes one. For any other, that of classifier-free guidance.
        negative_prompt: What that guidance steers away from.
        shift: Of a flow's noise levels. By default, its scheduler's.
    """

    needs: ClassVar = {LATENTS: "it is for diffusion models."}
    void_options = (
        Void(
            "negative_prompt",
            when=lambda options, recipe: options["guidance_scale"] == 1,
            reason="when guidance_scale is 1. Raise that, or remove this.",
        ),
    )

    def __init__(
        self,
        processor: Family,
        output_dir: Path,
        prompts: Annotated[list[str], Field(min_length=1)],
        every: PositiveInt = 250,
        width: PositiveInt = 512,
        height: PositiveInt = 512,
        frames: PositiveInt = 1,
        num_inference_steps: PositiveInt = 20,
        guidance_scale: NonNegativeFloat = 3.5,
        negative_prompt: str = "",
        shift: PositiveFloat | None = None,
    ) -> None:
        if processor.why_no_samples:
            raise OptionError("", f"cannot draw with {type(processor).__name__}: {processor.why_no_samples}.")
        in_time, multiple = processor.compression[0], processor.compression[1] * processor.patch
        for option, size in (("width", width), ("height", height)):
            if size % multiple:
                raise OptionError(option, f"must be a multiple of {multiple} for this model.")
        if limit := processor.size_limit_passed(height, width):
            raise OptionError(
                "width", f"and height are {width} x {height}, and this model takes at most {limit}. Lower them."
            )
        if (frames - 1) % in_time or (frames > 1 and not processor.frame_rate):
            raise OptionError("frames", "must be 1" + f", {in_time + 1} or so on" * (in_time > 1) + " for this model.")
        self.family, self.folder, self.prompts, self.every = processor, output_dir / "samples", prompts, every
        self.shape, self.geometry = processor.latent_shape(frames, height, width), torch.tensor([[height, width, 0, 0]])
        self.scale, self.negative_prompt = guidance_scale, negative_prompt
        self.levels = shifted(torch.linspace(1, 0, num_inference_steps + 1)[:-1], shift or self._usual_shift())

    def _usual_shift(self) -> float:
        scheduler = self.family.scheduler_settings
        if scheduler.get("use_dynamic_shifting"):
            return shift_for(self.family.tokens_in(self.shape), scheduler)
        return scheduler.get("shift", scheduler.get("flow_shift", 1)) if isinstance(self.family.process, Flow) else 1

    @staticmethod
    def prompts_to_encode(options: Mapping[str, Any]) -> list[str]:
        return [*options["prompts"], options["negative_prompt"]]

    def on_start(self, run: BaseRecipe) -> None:
        self.has_begun = run.step > 0

    def before_step(self, run: BaseRecipe) -> None:
        """Draw the first samples here and not in `on_start`, where swap may not be ready."""
        if not self.has_begun:
            self.has_begun = True
            self._draw(run, 0)

    def after_step(self, run: BaseRecipe) -> None:
        if run.step % self.every == 0 or run.step == run.step_scheduler.total_steps:
            self._draw(run, run.step)

    def _draw(self, run: BaseRecipe, step: int) -> None:
        mesh = run.mesh
        # Ranks that share a model must all run it.
        latents = self._denoised(run) if mesh.splits_model else None
        if mesh.round_length and not mesh.ranks.is_first:
            return
        mesh.step_ranks.from_first(lambda: self._write_or_warn(run, step, latents))

    def _write_or_warn(self, run: BaseRecipe, step: int, latents: list[Tensor] | None) -> None:
        """The run is worth more than its pictures."""
        try:
            self._write(run, step, latents or self._denoised(run))
        except (OSError, MemoryError, RuntimeError) as error:
            if not (isinstance(error, OSError) or is_out_of_memory(error)):
                raise
            remedy = "" if isinstance(error, OSError) else " Lower their width, height or frames."
            log.warning(f"The samples of step {step} could not be made: {first_line(error)}.{remedy}")

    @torch.no_grad()
    def _denoised(self, run: BaseRecipe) -> list[Tensor]:
        modes = {module: module.training for module in run.model.modules()}
        run.model.eval()
        try:
            with run.generators.preserved():
                return [self._one(run, number, prompt) for number, prompt in enumerate(self.prompts)]
        finally:
            for module, mode in modes.items():
                module.training = mode

    def _one(self, run: BaseRecipe, number: int, prompt: str) -> Tensor:
        noise = torch.randn(1, *self.shape, generator=torch.Generator().manual_seed(derive_seed("sample", number)))
        clean = torch.zeros_like(noise)
        for level in self.levels.split(1):
            blend = self.family.process.blend(level)
            predict = partial(self._predict, run, noisy := blend.input(clean, noise), blend.timestep)
            prediction = predict(prompt)
            if self.scale != 1 and not self.family.config.get("guidance_embeds"):
                prediction = predict(self.negative_prompt).lerp(prediction, self.scale)
            clean, noise = blend.parts(noisy, prediction)
        return clean[0]

    def _predict(self, run: BaseRecipe, noisy: Tensor, timestep: Tensor, prompt: str) -> Tensor:
        dataset = vars(run.dataloader)["dataset"]
        text = {name: item[None] for name, item in dataset.embeddings_of(prompt).items()}
        arguments = self.family.arguments(Request(noisy, timestep, text, self.scale, self.geometry, dataset.frame_rate))
        with run.mesh.autocast():
            output = run.model(
                **tree_map_only(Tensor, lambda item: item.to(run.mesh.device), arguments), return_dict=False
            )
        return self.family.prediction(output[0], noisy.shape).float().cpu()

    def _write(self, run: BaseRecipe, step: int, latents: list[Tensor]) -> None:
        dataset = vars(run.dataloader)["dataset"]
        encoders = dataset.encoders
        self.folder.mkdir(exist_ok=True)
        ways: dict[str, dict[str, bool]] = {"as usual": {}}
        if not encoders.tiles:
            ways["in tiles"] = {"tiles": True}
        if run.mesh.device.type != "cpu":
            ways["on the CPU"] = {"tiles": True, "on_cpu": True}
        for options, fallback in zip_longest(ways.values(), list(ways)[1:]):
            try:
                with encoders.with_vae(**options):
                    paths = [
                        write_media(encoders.decode(own), self.folder / f"step_{step:06d}_{number}", dataset.frame_rate)
                        for number, own in enumerate(latents, 1)
                    ]
                drawn = [Sample(prompt, path=path) for prompt, path in zip(self.prompts, paths, strict=True)]
                return publish(run, step, drawn)
            except (MemoryError, RuntimeError) as error:
                if not (fallback and is_out_of_memory(error)):
                    raise
                log.info(f"Memory ran out while the samples were decoded. Trying again {fallback}.")
