"""Where a task's rows come from: files, a program's list, or a run's validation data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recipe_components.data.fields import folded
from recipe_components.data.file_rows import data_listing
from recipe_components.data.image_files import IMAGE_SUFFIXES, MOST_PIXELS, ImageFiles
from recipe_components.data.image_rows import IMAGE_FIELDS
from recipe_components.data.row_sets import RowImages, RowSet
from recipe_components.data.row_sources import folders_of, row_source
from recipe_components.data.shapes import SHAPES_HINT, ShapeReader
from recipe_components.evaluation.cases import Case
from recipe_engine import Recipe, RecipeError
from recipe_engine.config.rows import GivenRows
from recipe_engine.files import cache_folder

Rows = list[Path] | GivenRows


def rows_in(
    data: Rows,
    shapes: ShapeReader,
    like: Mapping[str, Any],
    sees_images: bool,
    text_unit: str = "paragraph",
) -> RowSet:
    """Open files, or the rows of a recipe or a program.

    Args:
        like: The options of a data set that say how to read rows, such as `text_field` and `image_field`.
    """
    texts = like.get("text_field") or "text"
    fields = [*([texts] if isinstance(texts, str) else texts), like.get("label_field") or "label"]

    def is_row(value: Any) -> bool:
        names = {folded(name) for name in value} if isinstance(value, dict) else set()
        others = {folded(fields[0]).partition(".")[0], *(IMAGE_FIELDS if sees_images else ())}
        return shapes.is_prompt_row(value) or ShapeReader({}, {}).is_prompt_row(value) or bool(names & others)

    path, given = (None, data) if isinstance(data, GivenRows) else (data, None)
    listing = data_listing(lambda file: sees_images and file.suffix.lower() in IMAGE_SUFFIXES)
    source = row_source(path, given, is_row, SHAPES_HINT, like.get("encoding"), like.get("field"), text_unit, listing)
    images = None
    if sees_images:
        own = ImageFiles(cache_folder("data").absolute() / "images", bool(like.get("allow_urls")), MOST_PIXELS)
        folders = [Path(like.get("image_dir") or folder).absolute() for folder in folders_of(source)]
        images = RowImages(own, folders, [*filter(None, [like.get("image_field")]), *IMAGE_FIELDS])
    return RowSet(source, source.names, shapes, images, fields=fields)


def cases_of_examples(dataset: Any, slot: str, max_rows: int | None) -> list[Case]:
    """Take the tokens of a data set that has no prompts. Only their perplexity can be measured."""
    examples = [dataset[number] for number in range(min(len(dataset), max_rows or len(dataset)))]
    if not all(
        isinstance(example, Mapping) and "input_ids" in example and "label" not in example for example in examples
    ):
        raise RecipeError(f"{slot} has neither rows nor a language model's tokens. Name a file of rows to evaluate on.")
    return [Case({}, f"{slot}:{number}", examples=[example]) for number, example in enumerate(examples, 1)]


def reading_options(recipe: Recipe) -> dict[str, Any]:
    """Return the training data's options that further rows of the same kind share."""
    shared = ("text_field", "label_field", "max_length", "image_field", "image_dir", "allow_urls")
    return {key: own.options[key] for own in recipe.specs["dataset"].family for key in shared if key in own.options}
