"""Examples with images, from local files or from the hub."""

import itertools
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import xxhash
from pydantic import Field

from recipe_components.data.cache import RowSource
from recipe_components.data.chat_dataset import ChatDataset
from recipe_components.data.examples import BadRow, Example, ImageInputs, Row
from recipe_components.data.fields import folded
from recipe_components.data.hub_dataset import HubDataset
from recipe_components.data.image_encoding import ImageRowEncoder, model_inputs, processed
from recipe_components.data.image_files import IMAGE_SUFFIXES, MOST_PIXELS, ImageFiles, local_path
from recipe_components.data.image_rows import IMAGE_FIELDS, part
from recipe_components.data.row_sets import RowImages
from recipe_components.data.row_sources import folders_of
from recipe_components.data.token_store import NOTES, StoredExamples
from recipe_components.data.tokenized_dataset import TokenizedDataset
from recipe_components.traits import IMAGES
from recipe_engine import OptionError, Recipe, RecipeError
from recipe_engine.config.values import InputPath


class ImageRows(TokenizedDataset):
    """What data sets with images share, wherever their rows come from.

    Args:
        image_field: The field that has a row's image or list of images. By default the first of `images`, `image`,
            `image_path` and `file_name`.
        image_dir: Where paths start. By default, at the data file's folder, or for `rows` at the working directory.
        allow_urls: Fetch images that are given as http or https URLs, once, into the cache.
        max_image_pixels: A larger image is a bad row.
        options: Those of the rows' source.
    """

    provides = (IMAGES,)
    free_on_resume: ClassVar = (*TokenizedDataset.free_on_resume, "image_dir", "allow_urls", "max_image_pixels")

    def __init__(
        self,
        processor: Any,
        image_field: str | None = None,
        image_dir: InputPath | None = None,
        allow_urls: bool = False,
        max_image_pixels: Annotated[int, Field(ge=1, le=MOST_PIXELS)] = 64_000_000,
        **options: Any,
    ) -> None:
        require_processor(processor)
        self.processor = processor
        self.fields = [image_field] if image_field else IMAGE_FIELDS
        self.image_dir = image_dir
        self.limits = allow_urls, max_image_pixels
        super().__init__(processor=processor, **options)

    def prepare(self, source: RowSource) -> None:
        self.files = ImageFiles(self.cache.root.absolute() / "images", *self.limits)
        folders = [Path(self.image_dir or folder).absolute() for folder in folders_of(source)]
        self.encoder = encoder = ImageRowEncoder(self.encoder, self.processor, self.files, folders, self.fields)
        self.row_images = RowImages(self.files, folders, self.fields)
        super().prepare(_WithImages(source, encoder, self.max_rows))
        self.summary += f" They have {self.examples.tally.totals.get('images', 0):,} images."
        self.image_counts = vars(self.examples)["image_counts"]

    def open(self, folder: Path, chosen: np.ndarray | None = None) -> StoredExamples:
        return StoredWithImages(folder, chosen, self.processor, self.files)


def require_processor(processor: Any) -> None:
    if processor is None:
        remedy = "Set model._target_ to recipe_components.models.VisionLanguageModel."
        raise OptionError("", f"has images, and the model sees none. {remedy}")


class ImageTextDataset(ImageRows, ChatDataset):
    """Conversations, captions and documents with any number of images in each, or none, from local files."""

    extra_by_module: ClassVar = {"PIL": "vision"}

    def is_row(self, value: Any) -> bool:
        names = {folded(name) for name in value} if isinstance(value, dict) else set()
        return super().is_row(value) or (bool(names & {"caption", "texts"}) and not names.isdisjoint(self.fields))

    def is_named_by_rows(self, file: Path) -> bool:
        return file.suffix.lower() in IMAGE_SUFFIXES


class HubImageTextDataset(ImageRows, HubDataset):
    """The rows of `ImageTextDataset`, from a data set that the `datasets` library loads. A stream needs `max_rows`."""

    extra_by_module: ClassVar = {"PIL": "vision", "datasets": "hub"}

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        yield from HubDataset.check_options(options, recipe)
        if not options.get("name"):
            yield OptionError("name", "is missing. Name a data set on the hub, or a folder.")
        if options["streaming"] and not options["max_rows"]:
            yield OptionError("streaming", "needs max_rows here, since every image is read before training. Set that.")


class _WithImages:
    """Rows whose key in the cache changes with any of their image files."""

    def __init__(self, rows: RowSource, encoder: ImageRowEncoder, max_rows: int | None) -> None:
        self.rows, self.encoder, self.max_rows = rows, encoder, max_rows
        self.names, self.fraction_read = rows.names, 0.0

    def content_key(self) -> Any:
        """Identify the images by size and time, because reading every one at each start would take too long."""
        digest = xxhash.xxh3_128()
        for row in itertools.islice(self.rows, self.max_rows):
            with suppress(BadRow):
                parted = part(row.value, self.encoder.fields, self.encoder.shapes.sources)
                for reference in (*parted.listed, *parted.named):
                    if path := local_path(reference, self.encoder.folders[row.file]):
                        digest.update(repr((path, _size_and_time(path))).encode(errors="replace"))
        return self.rows.content_key(), digest.hexdigest()

    def __iter__(self) -> Iterator[Row]:
        for row in self.rows:
            self.fraction_read = self.rows.fraction_read
            yield row


def _size_and_time(path: Path) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        return path.stat().st_size, path.stat().st_mtime_ns
    return None


class StoredWithImages(StoredExamples):
    def __init__(self, folder: Path, chosen: np.ndarray | None, processor: Any, files: ImageFiles) -> None:
        super().__init__(folder, chosen)
        self.processor, self.files = processor, files
        digest, starts, counts = xxhash.xxh3_128(self.fingerprint.encode()), [0], []
        with (folder / NOTES).open("rb") as notes:
            for line in notes:
                starts.append(starts[-1] + len(line))
                counts.append(len(hashes := json.loads(line)["hashes"]))
                digest.update("".join(hashes).encode())
        self.fingerprint = digest.hexdigest()
        self.starts, self.image_counts = (
            np.array(own)[slice(None) if chosen is None else chosen] for own in (starts, counts)
        )

    def __getitem__(self, index: int) -> Example:
        example = super().__getitem__(index)
        with (self.folder / NOTES).open("rb") as notes:
            notes.seek(self.starts[index])
            note = json.loads(notes.readline())
        if note["images"]:
            try:
                example["image_inputs"] = self._inputs(note, example["input_ids"])
            except BadRow as error:
                raise RecipeError(f"An image has changed since the run began: {error}") from error
        return example

    def _inputs(self, note: dict[str, Any], input_ids: list[int]) -> ImageInputs:
        inputs = processed(self.processor, note["text"], [self.files.read(Path(item)) for item in note["images"]])
        if inputs["input_ids"][0, : len(input_ids)].tolist() != input_ids:
            raise BadRow(f"{', '.join(note['images'])} now gives other tokens. Put it back as it was.")
        return model_inputs(inputs, input_ids, len(note["images"]))

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredWithImages, (self.folder, self.chosen, self.processor, self.files)
