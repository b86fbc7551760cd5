"""A pipeline's text encoders and its VAE, each in memory only while it is needed."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recipe_components.building.builder import build_unnamed_model
from recipe_components.diffusion.family import Embeddings, Family
from recipe_components.models.heap import trim_heap
from recipe_components.models.on_meta import built_on_meta, follow_dtype_plan
from recipe_components.models.weights import OnMeta
from recipe_components.swap import LayerSwap
from recipe_engine import Mesh, Recipe
from recipe_engine.rng import Generators

_SMALL_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json", "vocab.json", "merges.txt", "spiece.model")


class Encoders:
    """The text encoders compute in bf16 if the run does, and else in fp32, since T5 overflows fp16. The VAE is in fp32.

    Args:
        swap_folder: Keep only a few blocks of each text encoder in memory, with this as the working folder.
    """

    def __init__(self, family: Family, mesh: Mesh, recipe: Recipe, swap_folder: Path | None, tiles: bool) -> None:
        self.family, self.mesh, self.recipe, self.swap_folder, self.tiles = family, mesh, recipe, swap_folder, tiles
        self.dtype = torch.bfloat16 if mesh.precision == "bf16" else torch.float32
        self.loaded: dict[str, Any] = {}
        self.vae_device = mesh.device

    def files_for(self, kind: str) -> list[Path]:
        """List the files that the results of that kind depend on."""
        found: list[Path | None] = []
        for part in self.family.parts_for(kind):
            found += (self.family.files.file(part, name) for name in _SMALL_FILES)
            found += () if part.startswith("tokenizer") else self.family.files.weights(part)
        return [path for path in found if path]

    @contextmanager
    def for_prompts(self) -> Iterator[Callable[[list[str]], Embeddings]]:
        with self._briefly() as stack:
            parts = {part: self._text_part(part, stack) for part in self.family.parts_for("prompts")}
            self.loaded["text"] = self.family.text_pipeline(parts)
            del parts
            yield lambda prompts: self.family.encode_prompts(self.loaded["text"], prompts, self.mesh.device)

    @contextmanager
    def with_vae(self, tiles: bool = False, on_cpu: bool = False) -> Iterator[None]:
        self.vae_device = torch.device("cpu") if on_cpu else self.mesh.device
        with self._briefly():
            for part in self.family.parts_for("latents"):
                self.loaded[part] = self.family.files.load(part).to(self.vae_device).eval()
                if tiles or self.tiles:
                    self.loaded[part].enable_tiling()
            yield

    def encode(self, pixels: Tensor) -> Tensor:
        return self.family.encode(self.loaded.get("vae"), pixels[None].to(self.vae_device))[0].float().cpu()

    def decode(self, latents: Tensor) -> Tensor:
        return self.family.decode(self.loaded.get("vae"), latents[None].to(self.vae_device))[0].float().cpu()

    @contextmanager
    def _briefly(self) -> Iterator[ExitStack]:
        try:
            with ExitStack() as stack, torch.no_grad(), Generators(self.mesh.device).preserved():
                yield stack
        finally:
            self.loaded.clear()
            gc.collect()
            trim_heap()
            if self.mesh.device.type != "cpu":
                torch.get_device_module(self.mesh.device).empty_cache()

    def _text_part(self, part: str, stack: ExitStack) -> Any:
        files, device = self.family.files, self.mesh.device
        if part.startswith("tokenizer"):
            tokenizer = files.load(part)
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            return tokenizer
        if not self.swap_folder:
            return files.load(part, dtype=self.dtype).to(device).eval()
        from recipe_components.models.pretrained_weights import PretrainedWeights

        kind = files.kind(part)
        build = partial(kind._from_config, kind.config_class.from_dict(files.document(part)), dtype=self.dtype)
        model = follow_dtype_plan(built_on_meta(build), self.dtype).requires_grad_(False).eval()
        weights = PretrainedWeights(model, files.weights(part))
        swap = LayerSwap(self.mesh, self.recipe, weights, self.swap_folder, prefetch=1, store="disk")
        built = build_unnamed_model(OnMeta(model, weights, device), {"swap": swap}, self.recipe, self.mesh)
        return stack.enter_context(built).module
