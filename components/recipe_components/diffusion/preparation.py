"""From files and captions to examples in the cache."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from recipe_components.data.examples import BadRow
from recipe_components.diffusion.cache import LatentCache, key_of, with_progress
from recipe_components.diffusion.captions import Captioned
from recipe_components.diffusion.encoders import Encoders
from recipe_components.diffusion.media import Bucket, Extent, Media, bucket_for, crop_of
from recipe_engine import RecipeError
from recipe_engine.errors import first_line

log = logging.getLogger(__name__)

# To be raised when the same files would give other latents or embeddings.
_VERSION = 2
# Swapped encoders are read once for each batch.
_PROMPTS_AT_ONCE = 8


class Clip(NamedTuple):
    """An image or a video in one bucket.

    Attributes:
        content: A hash of the file.
        mask_content: That of its mask.
    """

    path: str
    caption: str
    bucket: Bucket
    geometry: tuple[int, int, int, int]
    content: str
    mask_path: str | None
    mask_content: str | None


@dataclass
class Preparation:
    cache: LatentCache
    encoders: Encoders
    media: Media
    resolutions: Sequence[int]
    aspect_ratios: Sequence[float]
    frame_counts: Sequence[int]
    anew: bool

    def clips_of(self, item: Captioned, prefix: str) -> Iterator[Clip]:
        """Return a file's clip for each resolution."""
        family, (extent, content) = self.encoders.family, self._about(item.path)
        mask, mask_content = self._about(item.mask) if item.mask else (extent, None)
        if abs(mask.width * extent.height / (mask.height * extent.width) - 1) > 0.02:
            raise BadRow(f"its mask {item.mask} is {mask.width} x {mask.height}, which is not its own shape.")
        frames, multiple = self._frames_for(extent), family.compression[1] * family.patch
        for resolution in self.resolutions:
            bucket = bucket_for(extent, resolution, self.aspect_ratios, multiple, frames)
            geometry = extent.height, extent.width, *crop_of(extent, bucket)
            mask_path = str(item.mask) if item.mask else None
            yield Clip(
                str(item.path), (prefix + item.caption).strip(), bucket, geometry, content, mask_path, mask_content
            )

    def _about(self, path: Path) -> tuple[Extent, str]:
        try:
            is_there = path.is_file()
        except (OSError, ValueError) as error:
            raise BadRow(f"{path} cannot be read: {first_line(error)}.") from error
        if not is_there:
            raise BadRow(f"{path} does not exist.")
        return Extent(*self.cache.about(path, self.media.measure, self.anew)), self.cache.about(path, anew=self.anew)

    def _frames_for(self, extent: Extent) -> int:
        if extent.seconds is None:
            return 1
        family, there = self.encoders.family, self.media.frames_in(extent.seconds)
        if not (family.frame_rate and family.takes_video):
            raise BadRow(f"it is a video, and {type(family).__name__} takes only images. Move it away.")
        if there < min(self.frame_counts):
            raise BadRow(
                f"it has {there} frames at {self.media.frame_rate:g} a second, fewer than any of frame_counts."
            )
        return max(count for count in self.frame_counts if count <= there)

    @cached_property
    def identities(self) -> dict[str, str]:
        """Identify the encoders of "latents" and of "prompts" by their files' contents and by how they are run."""
        family = self.encoders.family
        ways = {
            "latents": (self.encoders.tiles, family.scheduler_settings.get("sigma_data")),
            "prompts": self.encoders.dtype,
        }
        return {
            kind: key_of(
                _VERSION,
                family.identity,
                way,
                [self.cache.about(path) for path in self.encoders.files_for(kind)],
            )
            for kind, way in ways.items()
        }

    def latent_key(self, clip: Clip) -> str:
        rate = self.media.frame_rate * (clip.bucket.frames > 1)
        return key_of(self.identities["latents"], clip.content, clip.bucket, rate)

    def mask_key(self, clip: Clip) -> str:
        return key_of(_VERSION, clip.mask_content, clip.bucket, self.encoders.family.compression)

    def prompt_key(self, prompt: str) -> str:
        return key_of(self.identities["prompts"], prompt)

    def require(self, clips: Sequence[Clip]) -> None:
        """Find now, and not at some later step, that a part of a trusted cache has been pruned."""
        for clip in clips:
            masks = [self.mask_key(clip)] if clip.mask_path else []
            for key in (self.latent_key(clip), self.prompt_key(clip.caption), *masks):
                self.cache.require(key)

    def encode_prompts(self, prompts: Sequence[str]) -> None:
        if not (
            lacking := [own for own in dict.fromkeys(prompts) if self.anew or not self.cache.has(self.prompt_key(own))]
        ):
            return
        log.info(f"Encoding {len(lacking):,} prompts.")
        with self.encoders.for_prompts() as encode:
            for start in with_progress(range(0, len(lacking), _PROMPTS_AT_ONCE), "Encoding prompts"):
                embeddings = encode(batch := lacking[start : start + _PROMPTS_AT_ONCE])
                for row, prompt in enumerate(batch):
                    self._keep(
                        self.prompt_key(prompt), {name: item[row] for name, item in embeddings.items()}, repr(prompt)
                    )

    def encode_clips(self, clips: Sequence[Clip]) -> None:
        for clip in clips:
            if clip.mask_path and (self.anew or not self.cache.has(self.mask_key(clip))):
                mask = self.media.mask(Path(clip.mask_path), clip.bucket, self.encoders.family.compression[1])
                self.cache.write(self.mask_key(clip), {"mask": mask})
        distinct = {self.latent_key(clip): clip for clip in clips}.items()
        if not (lacking := [(key, clip) for key, clip in distinct if self.anew or not self.cache.has(key)]):
            return
        log.info(f"Encoding {len(lacking):,} images and videos.")
        with self.encoders.with_vae():
            for key, clip in with_progress(lacking, "Encoding images and videos"):
                self._keep(
                    key, {"latents": self.encoders.encode(self.media.pixels(Path(clip.path), clip.bucket))}, clip.path
                )

    def _keep(self, key: str, tensors: dict[str, Tensor], source: str) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise RecipeError(
                f"The encoding of {source} is not finite. Check the model's files, or use precision: fp32."
            )
        self.cache.write(key, tensors)
