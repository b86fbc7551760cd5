"""The image models."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe_components.diffusion.family import Embeddings, Family, Request, per_channel
from recipe_components.diffusion.pipeline_files import NAME
from recipe_components.diffusion.processes import Discrete, Process
from recipe_engine import OptionError


class Flux(Family):
    """FLUX.1. Its tokens are squares of four of a latent's places."""

    pipeline = "FluxPipeline"
    blocks = ("transformer_blocks", "single_transformer_blocks")
    patch = 2

    def encode_prompts(self, pipeline: Any, prompts: list[str], device: torch.device) -> Embeddings:
        states, pooled, _ = pipeline.encode_prompt(prompts, device=device)
        return {"encoder_hidden_states": states, "pooled_projections": pooled}

    def arguments(self, request: Request) -> dict[str, Any]:
        latents = F.pixel_unshuffle(request.latents, 2)
        places = torch.cartesian_prod(*(torch.arange(size) for size in (1, *latents.shape[2:]))).float()
        own = {"hidden_states": latents.flatten(2).mT, "timestep": request.timestep / 1000, "img_ids": places}
        if self.config.get("guidance_embeds"):
            own["guidance"] = torch.full_like(request.timestep, request.guidance)
        return request.text | own | {"txt_ids": torch.zeros(request.text["encoder_hidden_states"].shape[1], 3)}

    def prediction(self, output: Tensor, shape: torch.Size) -> Tensor:
        return F.pixel_shuffle(output.mT.unflatten(2, (shape[2] // 2, shape[3] // 2)), 2)


class Chroma(Flux):
    """Flux without CLIP or guidance, and with a mask on its prompt's padding."""

    pipeline = "ChromaPipeline"

    def encode_prompts(self, pipeline: Any, prompts: list[str], device: torch.device) -> Embeddings:
        states, _, mask, *_ = pipeline.encode_prompt(prompts, device=device, do_classifier_free_guidance=False)
        return {"encoder_hidden_states": states, "attention_mask": mask}

    def arguments(self, request: Request) -> dict[str, Any]:
        own = super().arguments(request)
        # Attention adds a mask of floats to its scores, so this hides no padding. The pipeline passes the same, and
        # a model that was trained with a true mask would be sampled without one.
        return own | {"attention_mask": F.pad(own["attention_mask"], (0, len(own["img_ids"])), value=1)}


class SD3(Family):
    """Stable Diffusion 3 and 3.5."""

    pipeline = "StableDiffusion3Pipeline"

    def encode_prompts(self, pipeline: Any, prompts: list[str], device: torch.device) -> Embeddings:
        states, _, pooled, _ = pipeline.encode_prompt(prompts, None, None, device, do_classifier_free_guidance=False)
        return {"encoder_hidden_states": states, "pooled_projections": pooled}

    def arguments(self, request: Request) -> dict[str, Any]:
        return request.text | {"hidden_states": request.latents, "timestep": request.timestep}

    def size_limit_passed(self, height: int, width: int) -> str | None:
        most = (self.config["pos_embed_max_size"] or 0) * self.patch * self.compression[1]
        return f"{most} pixels a side" if 0 < most < max(height, width) else None


class SDXL(Family):
    """A UNet, which predicts the noise or v, and is told how each image was cropped."""

    pipeline = "StableDiffusionXLPipeline"
    denoiser = "unet"

    @cached_property
    def process(self) -> Process:
        if "beta_schedule" not in self.scheduler_settings:
            raise OptionError(
                NAME,
                "has a scheduler with no beta_schedule, such as EDM's, and SDXL is trained only on DDPM's steps. "
                "For such a model, write a Family with its own `process` and name it in model.family.",
            )
        return Discrete(self.scheduler_settings)

    @property
    def patch(self) -> int:
        return 2 ** (len(self.config["block_out_channels"]) - 1)

    def encode_prompts(self, pipeline: Any, prompts: list[str], device: torch.device) -> Embeddings:
        states, _, pooled, _ = pipeline.encode_prompt(prompts, device=device, do_classifier_free_guidance=False)
        if self.files.index.get("force_zeros_for_empty_prompt", True):
            is_empty = torch.tensor([not prompt for prompt in prompts])
            states[is_empty], pooled[is_empty] = 0, 0
        return {"states": states, "pooled": pooled}

    def arguments(self, request: Request) -> dict[str, Any]:
        size = torch.tensor(request.latents.shape[2:]).expand(len(request.latents), 2) * self.compression[1]
        added = {"text_embeds": request.text["pooled"], "time_ids": torch.cat([request.geometry, size], 1).float()}
        own = {"sample": request.latents, "timestep": request.timestep, "encoder_hidden_states": request.text["states"]}
        return own | {"added_cond_kwargs": added}

    def normalization(self, vae: Any, latents: Tensor) -> tuple[Tensor | float, Tensor | float]:
        if vae.config.latents_mean is None or vae.config.latents_std is None:
            return 0.0, vae.config.scaling_factor
        mean, deviation = (per_channel(own, latents) for own in (vae.config.latents_mean, vae.config.latents_std))
        return mean, vae.config.scaling_factor / deviation


class Lumina2(Family):
    """Lumina-Image 2.0, whose time and prediction both run from the noise to the image."""

    pipeline = "Lumina2Pipeline"
    blocks = ("noise_refiner", "context_refiner", "layers")

    def encode_prompts(self, pipeline: Any, prompts: list[str], device: torch.device) -> Embeddings:
        states, mask, *_ = pipeline.encode_prompt(prompts, False, device=device)
        if "" in prompts:  # The prompt that guidance steers away from has no system prompt before it.
            *_, empty_states, empty_mask = pipeline.encode_prompt([""], True, device=device)
            is_empty = torch.tensor([not prompt for prompt in prompts])
            states[is_empty], mask[is_empty] = empty_states, empty_mask
        return {"encoder_hidden_states": states, "encoder_attention_mask": mask}

    def arguments(self, request: Request) -> dict[str, Any]:
        return request.text | {"hidden_states": request.latents, "timestep": 1 - request.timestep / 1000}

    def prediction(self, output: Tensor, shape: torch.Size) -> Tensor:
        return -output


class HiDream(Family):
    """HiDream-I1. Name its Llama in `model.components`, as `text_encoder_4` and `tokenizer_4`."""

    pipeline = "HiDreamImagePipeline"
    blocks = ("double_stream_blocks", "single_stream_blocks")

    def encode_prompts(self, pipeline: Any, prompts: list[str], device: torch.device) -> Embeddings:
        t5, _, llama, _, pooled, _ = pipeline.encode_prompt(prompts, device=device, do_classifier_free_guidance=False)
        return {"encoder_hidden_states_t5": t5, "llama": llama.transpose(0, 1), "pooled_embeds": pooled}

    def arguments(self, request: Request) -> dict[str, Any]:
        own = request.text | {"hidden_states": request.latents, "timesteps": request.timestep}
        own["encoder_hidden_states_llama3"] = own.pop("llama").transpose(0, 1)
        return own

    def size_limit_passed(self, height: int, width: int) -> str | None:
        """Check the size, since this model pads any latent but a square one to a fixed number of tokens."""
        rows, columns = (size * self.compression[1] for size in self.config["max_resolution"])
        is_over = height != width and height * width > rows * columns
        return f"the area of {columns} x {rows} in a picture that is not square" if is_over else None

    def adapt(self, denoiser: nn.Module) -> None:
        # Its own switch for an output in the latent's shape also keeps all gradients from the routed experts.
        if self.config["force_inference_output"]:
            raise ValueError(
                "force_inference_output must be false in model.config, or the experts would not be trained"
            )
        denoiser.register_forward_hook(self._from_patches, with_kwargs=True)

    def _from_patches(self, denoiser: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        if not denoiser.training:
            return output
        rows, columns = (size // self.patch for size in kwargs["hidden_states"].shape[2:])
        patches = output[0][:, :, : rows * columns].mT.flatten(1, 2)
        return (F.pixel_shuffle(patches.unflatten(2, (rows, columns)), self.patch),)

    def prediction(self, output: Tensor, shape: torch.Size) -> Tensor:
        return -output
