"""From files and captions to examples in the cache."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from recipe_components.data.examples import BadRow
from recipe_components.diffusion.cache import LatentCache, key_of
from recipe_components.diffusion.caption_variants import Wording
from recipe_components.diffusion.captions import Captioned
from recipe_components.diffusion.clips import Clip, Prompt, Source
from recipe_components.diffusion.encoders import Encoders
from recipe_components.diffusion.media import Bucket, Extent, Media, bucket_for, crop_of
from recipe_components.progress import with_progress
from recipe_engine import OptionError, RecipeError
from recipe_engine.errors import first_line

log = logging.getLogger(__name__)

T = TypeVar("T")

# To be raised when the same files would give other latents or embeddings.
_VERSION = 2
# Swapped encoders are read once for each batch.
_PROMPTS_AT_ONCE = 8


@dataclass
class Preparation:
    cache: LatentCache
    encoders: Encoders
    media: Media
    resolutions: Sequence[int] = ()
    aspect_ratios: Sequence[float] = ()
    frame_counts: Sequence[int] = ()
    anew: bool = False

    def clips_of(self, item: Captioned, wording: Wording) -> Iterator[Clip]:
        """Return a file's clip for each resolution."""
        family, (extent, content) = self.encoders.family, self._about(item.path)
        mask, mask_content = self._about(item.mask) if item.mask else (extent, None)
        if abs(mask.width * extent.height / (mask.height * extent.width) - 1) > 0.02:
            raise BadRow(f"its mask {item.mask} is {mask.width} x {mask.height}, which is not its own shape.")
        frames, (caption, variants) = self._frames_for(extent), wording.prompts(item.captions)
        if family.source == "picture" and family.needs_source and not item.source:
            raise BadRow(f"{type(family).__name__} needs the picture that it was edited from. Set source_dir.")
        if family.source == "first_frame" and frames == 1:
            raise BadRow(f"it has one frame, which {type(family).__name__} is given. Move it away.")
        for resolution in self.resolutions:
            bucket = bucket_for(extent, resolution, self.aspect_ratios, self._multiple, frames)
            geometry = extent.height, extent.width, *crop_of(extent, bucket)
            source = Source(str(item.path), content, bucket) if family.source == "first_frame" else None
            if item.source and family.source == "picture":
                source = self._picture(item.source, resolution, self.aspect_ratios)
            mask_path = str(item.mask) if item.mask else None
            yield Clip(str(item.path), caption, bucket, geometry, content, mask_path, mask_content, variants, source)

    def source_for_sample(self, path: Path, size: Bucket) -> Source:
        """A first frame is cropped to the sample's size. A picture to edit keeps its shape, at the sample's area."""
        try:
            source = self._picture(path.absolute(), math.sqrt(size.height * size.width), ())
        except BadRow as error:
            raise OptionError("sources", f"cannot be used: {error}") from error
        return source._replace(bucket=size) if self.encoders.family.source == "first_frame" else source

    def _picture(self, path: Path, resolution: float, aspect_ratios: Sequence[float]) -> Source:
        extent, content = self._about(path)
        if extent.seconds is not None:
            raise BadRow(f"the source {path} is a video. Give an image.")
        ratios = aspect_ratios or [extent.width / extent.height]
        return Source(str(path), content, bucket_for(extent, resolution, ratios, self._multiple, 1))

    @property
    def _multiple(self) -> int:
        return self.encoders.family.compression[1] * self.encoders.family.patch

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
        """Identify the encoders of each kind of entry, by their files' contents and by how they are run."""
        family = self.encoders.family
        ways: dict[str, object] = {
            "latents": (self.encoders.tiles, family.scheduler_settings.get("sigma_data")),
            "prompts": self.encoders.dtype,
        }
        if family.source:
            ways["sources"] = self.encoders.tiles, family.given_frames
        return {
            kind: key_of(
                _VERSION,
                family.identity,
                way,
                [self.cache.about(path) for path in self.encoders.files_for(kind)],
                *((self.cache.about(path), strength) for path, strength in self.encoders.merged_into(kind)),
            )
            for kind, way in ways.items()
        }

    def latent_key(self, clip: Clip) -> str:
        rate = self.media.frame_rate * (clip.bucket.frames > 1)
        return key_of(self.identities["latents"], clip.content, clip.bucket, rate)

    def mask_key(self, clip: Clip) -> str:
        return key_of(_VERSION, clip.mask_content, clip.bucket, self.encoders.family.compression)

    def source_key(self, source: Source) -> str:
        return key_of(self.identities["sources"], source.content, source.bucket)

    def prompt_key(self, prompt: Prompt) -> str:
        text, source = self._as_encoded(prompt)
        return key_of(self.identities["prompts"], text, *source[1:] if source else ())

    def _as_encoded(self, prompt: Prompt) -> Prompt:
        return prompt if self.encoders.family.prompt_sees_source else Prompt(prompt.text)

    def embeddings_of(self, prompt: Prompt) -> dict[str, Tensor]:
        return self.cache.read(self.prompt_key(prompt))

    def encoded_source(self, source: Source | None) -> dict[str, Tensor]:
        return self.cache.read(self.source_key(source)) if source else {}

    def require(self, clips: Sequence[Clip]) -> None:
        """Find now, and not at some later step, that a part of a trusted cache has been pruned."""
        for clip in clips:
            masks = [self.mask_key(clip)] if clip.mask_path else []
            sources = [self.source_key(clip.source)] if clip.source else []
            for key in (self.latent_key(clip), *map(self.prompt_key, clip.prompts), *masks, *sources):
                self.cache.require(key)

    def encode_prompts(self, prompts: Sequence[Prompt]) -> None:
        """Encode those that the cache lacks, and their sources."""
        self._encode_sources([prompt.source for prompt in prompts if prompt.source])
        if not (lacking := self._lacking(map(self._as_encoded, prompts), self.prompt_key)):
            return
        log.info(f"Encoding {len(lacking):,} prompts.")
        size = 1 if self.encoders.family.prompt_sees_source else _PROMPTS_AT_ONCE
        with self.encoders.for_prompts():
            for start in with_progress(range(0, len(lacking), size), "Encoding prompts"):
                batch = lacking[start : start + size]
                if source := batch[0].source:
                    embeddings = self.encoders.encode_prompt_on(batch[0].text, self._pixels_of(source))
                else:
                    embeddings = self.encoders.encode_prompts([prompt.text for prompt in batch])
                for row, prompt in enumerate(batch):
                    own = {name: item[row] for name, item in embeddings.items()}
                    self._keep(self.prompt_key(prompt), own, repr(prompt.text))

    def _encode_sources(self, sources: Sequence[Source]) -> None:
        if not (lacking := self._lacking(sources, self.source_key)):
            return
        log.info(f"Encoding {len(lacking):,} source pictures.")
        with self.encoders.with_vae(kind="sources"):
            for source in with_progress(lacking, "Encoding source pictures"):
                encoded = self.encoders.encode_source(self._pixels_of(source), source.bucket.frames)
                self._keep(self.source_key(source), encoded, source.path)

    def _pixels_of(self, source: Source) -> Tensor:
        return self.media.pixels(Path(source.path), source.bucket._replace(frames=1))

    def _lacking(self, items: Iterable[T], key_for: Callable[[T], str]) -> list[T]:
        return [
            item for key, item in {key_for(own): own for own in items}.items() if self.anew or not self.cache.has(key)
        ]

    def encode_clips(self, clips: Sequence[Clip]) -> None:
        for clip in clips:
            if clip.mask_path and (self.anew or not self.cache.has(self.mask_key(clip))):
                mask = self.media.mask(Path(clip.mask_path), clip.bucket, self.encoders.family.compression[1])
                self.cache.write(self.mask_key(clip), {"mask": mask})
        if not (lacking := self._lacking(clips, self.latent_key)):
            return
        log.info(f"Encoding {len(lacking):,} images and videos.")
        with self.encoders.with_vae():
            for clip in with_progress(lacking, "Encoding images and videos"):
                latents = self.encoders.encode(self.media.pixels(Path(clip.path), clip.bucket))
                self._keep(self.latent_key(clip), {"latents": latents}, clip.path)

    def _keep(self, key: str, tensors: dict[str, Tensor], source: str) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise RecipeError(
                f"The encoding of {source} is not finite. Check the model's files, or use precision: fp32."
            )
        self.cache.write(key, tensors)
