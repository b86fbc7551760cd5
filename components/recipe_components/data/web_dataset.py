"""Examples with images, streamed from WebDataset's tar shards."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import xxhash
from pydantic import Field

from recipe_components.data.cache import refuse_bad_rows
from recipe_components.data.examples import Example, Row
from recipe_components.data.image_files import MOST_PIXELS, ImageFiles
from recipe_components.data.image_text_dataset import StoredWithImages, require_processor
from recipe_components.data.sample_encoding import HeldImages, SampleCounter, SampleEncoder
from recipe_components.data.shard_files import Shard, find_shards, shard_listing
from recipe_components.data.streamed_dataset import StreamedDataset
from recipe_components.data.tally import Tally
from recipe_components.data.tar_samples import Sample, samples_in
from recipe_components.data.token_store import StoredExamples
from recipe_components.traits import IMAGES
from recipe_engine import OptionError, Recipe, RecipeError, Void
from recipe_engine.config.values import PatternOrURL

log = logging.getLogger(__name__)

_RETRIES = 6


class WebDataset(StreamedDataset):
    """A stream of images, each with a caption in a .txt file or a conversation in a .json file, from tar shards.

    It starts over at its end, so `max_steps` must end the run. With `max_rows`, just those samples are read, into
    the cache, and it is no stream.

    Args:
        path: A shard, a folder, an fsspec URL, a pattern such as `a-{000..127}.tar` or `*.tar`, or a list of those.
        image_suffixes: Which of a sample's files are its images, such as `[jpg]`. By default, all that are images.
        max_image_pixels: A larger image is a bad row.
        storage_options: For fsspec, such as `endpoint_url`.
        options: Those of `TokenizedDataset`.
    """

    provides = (IMAGES,)
    extra_by_module: ClassVar = {"PIL": "vision"}
    free_on_resume: ClassVar = (*StreamedDataset.free_on_resume, "storage_options", "max_image_pixels")
    void_options = (
        *StreamedDataset.void_options,
        Void(
            "cache_dir",
            "rebuild_cache",
            "num_workers",
            when=lambda options, recipe: not options["max_rows"],
            reason="on a stream, which is tokenized as it is read. Remove it, or set max_rows.",
        ),
        Void(
            "storage_options",
            when=lambda options, recipe: "://" not in str(options["path"]),
            reason="without a URL in path. Remove it.",
        ),
    )
    preview_rows: ClassVar = 20
    has_images = True

    def __init__(
        self,
        processor: Any,
        path: PatternOrURL | Annotated[list[PatternOrURL], Field(min_length=1)],
        image_suffixes: Annotated[list[str], Field(min_length=1)] | None = None,
        max_image_pixels: Annotated[int, Field(ge=1, le=MOST_PIXELS)] = 64_000_000,
        storage_options: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        require_processor(processor)
        super().__init__(processor=processor, **options)
        listing, patterns = shard_listing(), map(str, path if isinstance(path, list) else [path])
        self.shards = find_shards(list(patterns), storage_options or {}, listing)
        cached = ImageFiles(self.cache.root.absolute() / "images", False, max_image_pixels)
        suffixes = [suffix.lower().lstrip(".") for suffix in image_suffixes or ()]
        self.encoder: SampleEncoder = SampleEncoder(
            self.encoder, processor, cached if self.max_rows else HeldImages(max_image_pixels), suffixes
        )
        self.retries = 0  # A wrong URL is to be refused at once.
        if self.max_rows:
            self.prepare(_FirstSamples(self.shards, self.max_rows))
            self.image_counts = vars(self.examples)["image_counts"]
        else:
            self.begin_stream([shard.name for shard in self.shards], [shard.file_name for shard in self.shards])
            self.counter = SampleCounter(self.encoder, self.on_bad_row == "skip")
            self.summary += f" Shards: {len(self.shards):,}."
        self.retries, self.is_context_told = _RETRIES, False
        self.summary += listing.summary
        self.warnings = [*self.warnings, *listing.warnings]

    def open(self, folder: Path, chosen: np.ndarray | None = None) -> StoredExamples:
        return StoredWithImages(folder, chosen, self.encoder.processor, self.encoder.files)

    def rows_in(self, file: int) -> Iterator[Sample]:
        return samples_in(self.shards[file], self.retries)

    def examples_of(self, row: Row) -> tuple[list[Example], Tally]:
        """Only count them, so that a shuffle buffer holds each image as its file has it."""
        ((examples, *_),), counted = self.counter.encode([row])
        later = (partial(self._complete, row, number, len(examples)) for number in range(len(examples)))
        return [{"input_ids": [], "labels": [], "complete": complete} for complete in later], counted

    def _complete(self, row: Row, number: int, count: int) -> Example:
        ((examples, *_),), tally = self.encoder.encode([row])
        refuse_bad_rows(tally, self.names, "refuse")
        if len(examples) != count:
            raise RecipeError(
                f"{self.names[row.file]}:{row.line}: the tokens that the processor gives this sample's images depend "
                "on more than their sizes. Remove max_length, or set max_rows."
            )
        if tally.totals.get("over context") and not (self.is_context_told or self.counter.needs_lengths):
            self.is_context_told = True
            log.warning(f"In the stream: {' '.join(tally.warnings(self.names))} Later ones are not named.")
        example = examples[number]
        complete: Example = {"input_ids": example["input_ids"], "labels": example["labels"]}
        if example["note"]["images"]:
            complete["image_inputs"] = self.encoder.image_inputs(example)
        return complete

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        yield from StreamedDataset.check_options(options, recipe)
        if options["validation_fraction"] and options["max_rows"] is None:
            remedy = "Name other shards in a validation_dataset, with max_rows."
            yield OptionError("validation_fraction", f"cannot be cut from a stream. {remedy}")


class _FirstSamples:
    def __init__(self, shards: Sequence[Shard], count: int) -> None:
        self.shards, self.count = shards, count
        self.names, self.fraction_read = [shard.name for shard in shards], 0.0

    def content_key(self) -> Any:
        digest = xxhash.xxh3_128()
        for sample, file, _ in itertools.islice(self, self.count):
            hashes = {suffix: xxhash.xxh3_128_hexdigest(own) for suffix, own in sample.files.items()}
            digest.update(ascii((file, sample.key, hashes, sample.fault)).encode())
        return digest.hexdigest()

    def __iter__(self) -> Iterator[Row]:
        for file, shard in enumerate(self.shards):
            yield from (Row(sample, file, line) for line, sample in enumerate(samples_in(shard, 0), 1))
