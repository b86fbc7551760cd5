"""Finds a folder's images and videos, and the caption of each."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from recipe_components.data.examples import BadRow
from recipe_components.data.fields import as_text, by_folded_name, is_absent
from recipe_components.data.file_rows import FileRows
from recipe_components.data.folders import FileListing
from recipe_components.data.text_files import read_lines
from recipe_components.diffusion.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from recipe_engine import OptionError, RecipeError

_LISTS = ("metadata.jsonl", "metadata.csv")
_FILE_FIELDS, _CAPTION_FIELDS = ("file_name", "image", "video"), ("text", "caption", "prompt")


class Captioned(NamedTuple):
    """A file with its caption. `place` is what a message calls it."""

    place: str
    path: Path
    caption: str
    mask: Path | None


class Unusable(NamedTuple):
    place: str
    cause: str


class FoundMedia(NamedTuple):
    """What some folders hold, and what is to be said of the files that are passed over."""

    items: list[Captioned | Unusable]
    warnings: list[str]
    summary: str


def find_media(sources: Sequence[Path], mask_dir: Path | None, default_caption: str | None) -> FoundMedia:
    """Find the files that a list names, if a source is or has one, or else all in the folder and below it."""
    suffixes = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".txt")
    listing = FileListing(
        lambda file: file.suffix.lower() in suffixes,
        f"files that end in {' '.join(suffixes)}",
        remedy="list their folder in `path`, or rename them",
    )
    mask_files = listing.files_at(mask_dir) if mask_dir else []
    masks = {
        file.relative_to(mask_dir).with_suffix(""): file
        for file in mask_files
        if mask_dir and file.suffix.lower() in IMAGE_SUFFIXES
    }
    items, used = list[Captioned | Unusable](), [*sources]
    for source in sources:
        lists = [source] if source.is_file() else [source / name for name in _LISTS if (source / name).is_file()]
        files = listing.files_at(source)
        if lists:
            reason = f"{lists[0].name} does not name them. Add them to it, or move them out of the folder."
            listing.pass_over(files + lists, reason)
        used += lists[:1] or files
        folder = lists[0].parent if lists else source
        found = _listed(lists[0], default_caption, used) if lists else _beside(files, mask_dir, default_caption)
        for item in found:
            if isinstance(item, Captioned) and not item.mask and item.path.is_relative_to(folder):
                item = item._replace(mask=masks.get(item.path.relative_to(folder).with_suffix("")))
            items.append(item)
    listing.pass_over(mask_files, "they lie in mask_dir and are the mask of no image or video. Name them alike.")
    used = [file for file in used if not (mask_dir and file.is_relative_to(mask_dir))]
    used += [item.mask for item in items if isinstance(item, Captioned) and item.mask]
    listing.excuse([*used, *{file.parent for file in used}, *([mask_dir] if mask_dir else [])])
    return FoundMedia(items, listing.warnings, listing.summary)


def _is_caption(file: Path) -> bool:
    return file.suffix.lower() == ".txt"


def _beside(files: list[Path], mask_dir: Path | None, default: str | None) -> Iterator[Captioned | Unusable]:
    paths = [path for path in files if not _is_caption(path) and not (mask_dir and path.is_relative_to(mask_dir))]
    for path in paths:
        text = path.with_suffix(".txt")
        try:
            if text.exists():
                with text.open("rb") as file:
                    yield Captioned(str(path), path, "".join(read_lines(file, str(text), None)).strip(), None)
            elif default is None:
                yield Unusable(str(path), f"it has no caption. Write one in {text.name}, or set default_caption.")
            else:
                yield Captioned(str(path), path, default, None)
        except (OSError, RecipeError) as error:
            yield Unusable(str(path), f"its caption cannot be read: {error}")
    for text in sorted(set(filter(_is_caption, files)) - {path.with_suffix(".txt") for path in paths}):
        kinds = " ".join(IMAGE_SUFFIXES + VIDEO_SUFFIXES)
        yield Unusable(str(text), f"it is the caption of no file that ends in one of {kinds}. Add that, or remove it.")


def _listed(listing: Path, default: str | None, named: list[Path]) -> Iterator[Captioned | Unusable]:
    """Read a list of files and captions. Each file that it names is added to `named`."""

    def is_row(value: object) -> bool:
        return isinstance(value, dict) and not set(_FILE_FIELDS).isdisjoint(str(name).strip().lower() for name in value)

    if listing.suffix not in (".jsonl", ".json", ".csv", ".tsv"):
        raise OptionError("path", f"names {listing}. Name a folder, or a list such as metadata.jsonl.")
    rows = FileRows([listing], is_row, "It needs the columns file_name and text.")
    for row in rows:
        place = f"{rows.names[0]}:{row.line}"
        try:
            if isinstance(row.value, BadRow):
                raise row.value
            fields = by_folded_name(row.value) if isinstance(row.value, dict) else {}
            name, caption, mask = (
                next((as_text(fields[key], key) for key in keys if not is_absent(fields.get(key))), None)
                for keys in (_FILE_FIELDS, _CAPTION_FIELDS, ("mask",))
            )
            if not name:
                raise BadRow("the row names no file. Give it a file_name.")
            named.append(listing.parent / name)
            if (caption := default if caption is None else caption.strip()) is None:
                raise BadRow(f"{name} has no caption. Give the row a text, or set default_caption.")
            yield Captioned(place, listing.parent / name, caption, listing.parent / mask if mask else None)
        except BadRow as error:
            yield Unusable(place, str(error))
