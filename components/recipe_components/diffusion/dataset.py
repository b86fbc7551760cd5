"""Captioned images and videos, as cached latents and embeddings."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Protocol, runtime_checkable

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, TypeAdapter

from recipe_components.data.examples import BadRow
from recipe_components.data.tally import MOST_BAD_ROWS_SHOWN
from recipe_components.diffusion.cache import LatentCache, key_of
from recipe_components.diffusion.caption_variants import Wording
from recipe_components.diffusion.captions import Captioned, FoundMedia, Unusable, find_media
from recipe_components.diffusion.clips import Clip, Prompt, Source, repeated, summary_of
from recipe_components.diffusion.encoders import Encoders
from recipe_components.diffusion.family import Family
from recipe_components.diffusion.media import Media, write_media
from recipe_components.diffusion.pipeline_files import listed
from recipe_components.diffusion.preparation import Preparation
from recipe_components.diffusion.sampling import sampler_of
from recipe_components.progress import with_progress
from recipe_components.traits import BUCKETS, DENOISER, LATENTS
from recipe_engine import Mesh, OptionError, Recipe, RecipeError, Void
from recipe_engine.config.values import InputPath
from recipe_engine.job_variables import local_rank

_USUAL_RATIOS = (1 / 2, 9 / 16, 2 / 3, 3 / 4, 1, 4 / 3, 3 / 2, 16 / 9, 2)
Several = Field(min_length=1)


class MediaDataset:
    """Images and videos with captions. They are encoded once, and the encoders are freed before the denoiser loads.

    Args:
        path: A folder, or a list of them. Each file has its caption in a `.txt` beside it, or in the folder's
            `metadata.jsonl`, as `file_name` and `text`.
        resolutions: Each file is used once at each: scaled to about this many pixels squared, and centre-cropped.
        aspect_ratios: Widths over heights, of which each file gets the nearest. By default nine, from 1/2 to 2.
        frame_counts: Each video gives its first so many frames, the most that it has.
        frame_rate: Videos are brought to this. By default, the family's.
        repeats: For folders by name, how often their files are used in an epoch.
        caption_prefix: Put before every caption, as it is.
        default_caption: For a file that has none.
        caption_dropout: The chance that a training example has an empty prompt instead.
        mask_dir: Images with the files' own names and subfolders. The loss counts where they are white.
        on_bad_file: Whether a file that cannot be used stops the run or is counted and left out.
        rebuild_cache: Encode everything again, and not only what is new or changed.
        trust_cache: Take the examples of the last start as they are, and look at no file.
        cache_dir: By default, ~/.cache/recipe-run/diffusion.
        swap_encoders: Keep only two blocks of each text encoder in memory.
        vae_tiling: Encode and decode a tile at a time, which needs less memory and changes the latents a little.
        caption_per_line: Each line of a caption is a caption of its own. A training example draws one in each epoch.
        shuffle_tags: Encode this many orders of each caption's tags, which commas part, and draw one in each epoch.
        keep_tags: How many of the first tags stay in front.
        source_dir: For an editing model, the pictures before the edit, with the files' own names and subfolders.
    """

    provides = (LATENTS,)
    needs: ClassVar = {
        DENOISER: "set model._target_ to recipe_components.diffusion.DiffusionModel.",
        BUCKETS: "set dataloader._target_ to recipe_components.diffusion.BucketLoader.",
    }
    free_on_resume = (
        "path",
        "mask_dir",
        "source_dir",
        "on_bad_file",
        "rebuild_cache",
        "trust_cache",
        "cache_dir",
        "swap_encoders",
    )
    void_options = (
        Void(
            "on_bad_file",
            when=lambda options, recipe: options["trust_cache"],
            reason="under trust_cache, which looks at no file. Remove one of the two.",
        ),
        Void("keep_tags", when=lambda options, recipe: not options["shuffle_tags"], reason="without shuffle_tags."),
    )

    def __init__(
        self,
        processor: Family,
        mesh: Mesh,
        recipe: Recipe,
        path: InputPath | Annotated[list[InputPath], Several],
        resolutions: Annotated[list[PositiveInt], Several] | PositiveInt = 512,
        aspect_ratios: Annotated[list[PositiveFloat], Several] | None = None,
        frame_counts: Annotated[list[PositiveInt], Several] | PositiveInt = 33,
        frame_rate: PositiveFloat | None = None,
        repeats: dict[str, PositiveInt] | None = None,
        caption_prefix: str = "",
        default_caption: str | None = None,
        caption_dropout: Annotated[float, Field(ge=0, le=1)] = 0.0,
        mask_dir: InputPath | None = None,
        on_bad_file: Literal["refuse", "skip"] = "refuse",
        rebuild_cache: bool = False,
        trust_cache: bool = False,
        cache_dir: Path | None = None,
        swap_encoders: bool = False,
        vae_tiling: bool = False,
        caption_per_line: bool = False,
        shuffle_tags: Annotated[int, Field(ge=0, le=1000)] = 0,
        keep_tags: NonNegativeInt = 0,
        source_dir: InputPath | None = None,
    ) -> None:
        _check_for_family(processor, listed(frame_counts), source_dir)
        if trust_cache and rebuild_cache:
            raise OptionError("trust_cache", "looks at no file, and rebuild_cache reads them all. Keep one.")
        self.family, self.caption_dropout, self.cache = processor, caption_dropout, LatentCache(cache_dir)
        self.frame_rate = frame_rate or processor.frame_rate or 1
        self.encoders = Encoders(processor, mesh, recipe, self.cache.root if swap_encoders else None, vae_tiling)
        self.warnings: list[str] = []
        buckets = listed(resolutions), aspect_ratios or _USUAL_RATIOS, listed(frame_counts)
        media = Media.at(self.frame_rate, self.cache.root)
        # One rank of a machine is enough to rebuild.
        self.preparation = Preparation(self.cache, self.encoders, media, *buckets, rebuild_cache and not local_rank())
        sources = [Path(item).absolute() for item in listed(path)]
        settings = sources, buckets, self.frame_rate, caption_prefix, default_caption, mask_dir, vae_tiling
        wording = Wording(caption_prefix, caption_per_line, shuffle_tags, keep_tags)
        name = key_of(
            (*settings, wording, source_dir) if any(wording[1:]) or source_dir else settings,
            self.encoders.dtype,
            {key: item for key, item in recipe.specs["model"].written.items() if key != "family"},
            processor.identity,
        )
        with self.cache.filling(name):
            if trust_cache:
                clips, passed_over = self._trusted(name)
            else:
                found = find_media(sources, mask_dir, default_caption, source_dir)
                passed_over = {"warnings": found.warnings, "summary": found.summary}
                clips = self._clips_of(found, wording, on_bad_file)
            _check_sizes(clips, processor)
            self.clips = repeated(clips, repeats or {}, sources)
            if mask_dir and not any(clip.mask_path for clip in clips):
                raise OptionError("mask_dir", "has no image with the name of one of the files. Name them alike.")
            self._encode_prompts(clips, recipe, trust_cache)
            if not trust_cache:
                self.preparation.encode_clips(clips)
                note = {"identities": self.preparation.identities, "clips": clips, "passed_over": passed_over}
                self.cache.write_note(name, note)
        self.fingerprint = key_of([clip.identity for clip in self.clips])
        self.summary = summary_of(clips, len(self.clips)) + passed_over["summary"]
        self.warnings += passed_over["warnings"]

    def _encode_prompts(self, clips: list[Clip], recipe: Recipe, has_captions: bool) -> None:
        """Encode the captions unless the cache has them, the empty prompt, and those of the samples."""
        captions = [] if has_captions else [prompt for clip in clips for prompt in clip.prompts]
        # A text encoder that sees the source has another empty prompt for each.
        needs_empty = self.caption_dropout or not self.family.prompt_sees_source
        empty = [Prompt("", clip.source) for clip in clips if needs_empty]
        self.preparation.encode_prompts([*captions, *empty, *_prompts_to_sample(recipe, self.preparation)])

    def _trusted(self, name: str) -> tuple[list[Clip], dict[str, Any]]:
        if not (note := self.cache.note(name)):
            raise OptionError("trust_cache", "is set, but nothing is cached for these settings. Run once without it.")
        self.preparation.identities = note["identities"]
        clips = TypeAdapter(list[Clip]).validate_python(note["clips"])
        self.preparation.require(clips)
        return clips, note.get("passed_over", {"warnings": [], "summary": ""})

    def _clips_of(self, media: FoundMedia, wording: Wording, on_bad_file: str) -> list[Clip]:
        found = media.items
        clips, bad = list[Clip](), [item for item in found if isinstance(item, Unusable)]
        for item in with_progress([item for item in found if isinstance(item, Captioned)], "Reading files"):
            try:
                clips += self.preparation.clips_of(item, wording)
            except BadRow as error:
                bad.append(Unusable(item.place, str(error)))
        causes = [f"{place}: {cause}" for place, cause in bad[:MOST_BAD_ROWS_SHOWN]]
        if bad and (on_bad_file == "refuse" or not clips):
            raise RecipeError(
                *causes, f"{len(bad):,} of {len(found):,} files cannot be used. Mend them, or set on_bad_file: skip."
            )
        if not clips:
            raise OptionError("path", "\n  ".join(["has no image or video.", *media.warnings]))
        if self.family.source != "picture" and any(item.source for item in found if isinstance(item, Captioned)):
            self.warnings.append(f"source_image is not read, since {type(self.family).__name__} is no editing model.")
        self.warnings += [
            "\n  ".join([f"{len(bad):,} of {len(found):,} files are skipped, starting with:", *causes])
        ] * bool(bad)
        return clips

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return an example without its embeddings, since its caption may be dropped."""
        clip = self.clips[index]
        mask = self.cache.read(self.preparation.mask_key(clip)) if clip.mask_path else {}
        return self.cache.read(self.preparation.latent_key(clip)) | mask

    def embeddings_of(self, prompt: str, source: Source | None = None) -> dict[str, Any]:
        return self.preparation.embeddings_of(Prompt(prompt, source))

    def described(self) -> Iterator[dict[str, Any]]:
        for clip in self.clips:
            own = {"file": clip.path, "caption": clip.caption, **clip.bucket._asdict(), "mask": clip.mask_path}
            more = {"captions": list(clip.variants), "source": clip.source and clip.source.path}
            yield own | {key: item for key, item in more.items() if item}

    def decode_to(self, folder: Path) -> int:
        """Write what the model is really trained on, after the crop and the VAE, with each caption beside it."""
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise RecipeError(
                f"--decode: {folder} exists and is not an empty folder, so it is left alone. Name a new one."
            )
        folder.mkdir(parents=True, exist_ok=True)
        distinct = list({(clip.path, clip.bucket): index for index, clip in enumerate(self.clips)}.values())
        with self.encoders.with_vae():
            for index in with_progress(distinct, "Decoding"):
                stem = folder / f"{index:05d}_{Path(self.clips[index].path).stem}"
                written = write_media(self.encoders.decode(self[index]["latents"]), stem, self.frame_rate)
                written.with_suffix(".txt").write_text(self.clips[index].caption, encoding="utf-8")
        return len(distinct)


def _check_for_family(family: Family, frame_counts: list[int], source_dir: Path | None) -> None:
    if source_dir and family.source != "picture":
        remedy = "Name one, for a single file in model.pipeline, or remove this."
        raise OptionError("source_dir", f"is for editing models, and {type(family).__name__} is none. {remedy}")
    if wrong := [count for count in frame_counts if (count - 1) % family.compression[0]]:
        step = family.compression[0]
        raise OptionError(
            "frame_counts", f"has {wrong[0]}, and this VAE takes 1, {step + 1}, {2 * step + 1} and so on."
        )


def _check_sizes(clips: list[Clip], family: Family) -> None:
    for (_, height, width), path in {clip.bucket: clip.path for clip in clips}.items():
        if limit := family.size_limit_passed(height, width):
            raise OptionError(
                "resolutions", f"makes {path} {width} x {height}, and this model takes at most {limit}. Lower it."
            )


@runtime_checkable
class NeedsPrompts(Protocol):
    """The class of a component that needs prompts of its own encoded, together with the data's captions."""

    def prompts_to_encode(self, options: Mapping[str, Any]) -> Iterable[str]:
        """Return them, as a static method."""


def _prompts_to_sample(recipe: Recipe, cached: Preparation) -> Iterator[Prompt]:
    """Callbacks are built after the denoiser, when there is no room for the encoders any more."""
    for spec in recipe.specs.values():
        if not isinstance(spec.kind, NeedsPrompts):
            continue
        if "sources" in spec.settings:
            with spec.blamed():
                yield from sampler_of(cached.encoders.family, spec.settings).prompts_for(
                    spec.settings["prompts"], spec.settings["sources"] or (), cached
                )
        else:
            yield from map(Prompt, spec.kind.prompts_to_encode(spec.settings))
