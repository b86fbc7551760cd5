"""Examples from a data set on the Hugging Face hub, downloaded or streamed."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from recipe_components.data.arrow import with_stored_images, without_nulls
from recipe_components.data.examples import Row
from recipe_components.data.file_rows import hash_file
from recipe_components.data.streamed_dataset import StreamedDataset
from recipe_components.data.tokenized_dataset import TokenizedDataset
from recipe_engine import ENDLESS, OptionError, Recipe, RecipeError, Void
from recipe_engine.config.values import NameOrPath
from recipe_engine.errors import first_line
from recipe_engine.extras import import_extra


class HubDataset(StreamedDataset):
    """A data set that the `datasets` library loads. It needs the `hub` extra.

    Args:
        name: A data set on the hub, or a folder laid out like one.
        subset: One of its configurations.
        split: Without streaming, this may be a slice, such as `train[:10%]`.
        data_files: Patterns for the files to read within it.
        revision: A branch, tag or commit. Pin it for a stream that must resume on the same rows.
        streaming: Read rows as training needs them, starting over at the end, so `max_steps` must end the run.
            With `max_rows`, just those rows are fetched, into the cache.
        options: Those of `TokenizedDataset`.
    """

    extra_by_module: ClassVar = {"datasets": "hub"}
    void_options = (
        *TokenizedDataset.void_options,
        Void(
            "cache_dir",
            "rebuild_cache",
            "num_workers",
            when=lambda options, recipe: options["streaming"] and not options["max_rows"],
            reason="on a stream, which is tokenized as it is read. Remove it, or set max_rows.",
        ),
    )

    def __init__(
        self,
        name: NameOrPath,
        subset: str | None = None,
        split: str = "train",
        data_files: str | list[str] | None = None,
        revision: str | None = None,
        streaming: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.rows = load_rows(name, subset, split=split, data_files=data_files, revision=revision, streaming=streaming)
        if streaming and self.max_rows is None:
            count = self.rows.num_shards
            self.begin_stream([f"{name} (part {shard + 1})" for shard in range(count)], count)
        else:
            self.prepare(HubRows(self.rows, name, self.max_rows))

    def rows_in(self, file: int) -> Iterator[Any]:
        return _read(self.rows.shard(len(self.names), file), self.names[file])

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        yield from TokenizedDataset.check_options(options, recipe)
        if options["streaming"] and options["validation_fraction"] and options["max_rows"] is None:
            yield OptionError("validation_fraction", "cannot be cut from a stream. Name a validation_dataset instead.")


def missing_name(options: Mapping[str, Any]) -> Iterator[OptionError]:
    """Check a subclass, whose `name` is hidden from the checker behind its `*source`."""
    if not options.get("name"):
        yield OptionError("name", "is missing. Name a data set on the hub, or a folder.")


def load_rows(name: str, subset: str | None, **options: Any) -> Any:
    """Load a split. Its images stay as the bytes or the paths that it stores."""
    datasets = import_extra("datasets", "hub")
    try:
        rows = datasets.load_dataset(name, subset, **options)
    except Exception as error:  # It raises many types of its own.
        raise OptionError("name", f"names {name}, which cannot be loaded: {first_line(error)}.") from error
    return with_stored_images(rows)


class HubRows:
    def __init__(self, rows: Any, name: str, max_rows: int | None) -> None:
        self.rows = rows
        self.names = [name]
        self.max_rows = max_rows
        self.fraction_read = 0.0

    def content_key(self) -> Any:
        if files := getattr(self.rows, "cache_files", None):
            return [hash_file(Path(file["filename"])) for file in files], str(self.rows.split), len(self.rows)
        digest = hashlib.sha256()
        for row in itertools.islice(self, self.max_rows):
            digest.update(json.dumps(row.value, default=str).encode())
        return digest.hexdigest()

    def __iter__(self) -> Iterator[Row]:
        total = len(self.rows) if hasattr(self.rows, "__len__") else ENDLESS
        for line, value in enumerate(_read(self.rows, self.names[0]), 1):
            self.fraction_read = line / total
            yield Row(value, 0, line)


def _read(rows: Any, name: str) -> Iterator[dict[str, Any]]:
    try:
        yield from map(without_nulls, rows)
    except Exception as error:
        raise RecipeError(f"{name} cannot be read: {first_line(error)}.") from error
