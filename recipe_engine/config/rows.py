"""Rows of data that a recipe holds itself. They are kept out of its tree, so that none of them is read as recipe."""

import json
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import xxhash

from recipe_engine.bindings import from_components
from recipe_engine.config.moves import followed
from recipe_engine.config.tree import NULLS, Node
from recipe_engine.errors import OptionError
from recipe_engine.files import sync, write_atomically

IS_ROWS = "rows of data, or the file in which a run keeps them"
# The annotation of an option named `rows`. From a recipe, the component gets a `GivenRows`.
Rows = Annotated[Sequence[Mapping[str, Any]] | Path, IS_ROWS]

_FOLDER = "rows"
_KEPT_NAME = re.compile(r"[0-9a-f]{32}\.jsonl")
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class GivenRows:
    """Rows as a file of JSON lines, so that the run which is given them reads just what a later process will.

    Args:
        name: Their place in the recipe, for messages.
        folder: Where the relative paths in them start.
        source: A run's file, or a function that gives the lines. That is called only once they are needed.
    """

    def __init__(self, name: str, folder: Path, source: Path | Callable[[], Iterable[str]]) -> None:
        self.name, self.folder, self.source = name, folder, source

    @classmethod
    def of(cls, rows: Any, name: str) -> "GivenRows":
        """Take what a program has given: any sequence of mappings, or a `datasets.Dataset`."""
        if isinstance(rows, GivenRows):
            return rows
        if complaint := _complaint(rows):
            raise OptionError("rows", complaint)
        return cls(name, Path.cwd(), lambda: from_components("data.row_lines:lines_of")(rows))

    @classmethod
    def typed(cls, rows: Node, name: str, folder: Path) -> "GivenRows":
        return cls(name, folder, partial(map, _as_json, rows.children.values()))

    @classmethod
    def kept(cls, file: Path, name: str) -> "GivenRows":
        if not (file.parent.name == _FOLDER and _KEPT_NAME.fullmatch(file.name)):
            raise OptionError("rows", f"takes the rows themselves, as a list. To read {file}, name it in `path`.")
        folder = Path.cwd()
        with suppress(OSError, ValueError, KeyError):  # Only images need it, and they name the remedy.
            note = json.loads(file.with_suffix(".json").read_bytes())
            folder = Path(followed(note["paths_from"], note["output_dir"], str(file.parent.parent)))
        return cls(name, folder, file)

    @cached_property
    def _written(self) -> tuple[Path, str]:
        if isinstance(self.source, Path):
            return self.source, self.source.name
        descriptor, path = tempfile.mkstemp(prefix="recipe-run-rows-")
        weakref.finalize(self, _remove, Path(path), os.getpid())
        digest = xxhash.xxh3_128()
        with os.fdopen(descriptor, "wb") as file:
            for line in self.source():
                # Half a character becomes JSON's escape for it, and is then refused with its row.
                file.write(data := f"{line}\n".encode(errors="backslashreplace"))
                digest.update(data)
        return Path(path), f"{digest.hexdigest()}.jsonl"

    @property
    def file(self) -> Path:
        return self._written[0]

    def __str__(self) -> str:
        """Name them by their contents, so that two recipes with the same rows read alike."""
        return self._written[1]

    def __getstate__(self) -> dict[str, Any]:
        """A data worker that is spawned gets the file's name, and not the program's rows."""
        return {"name": self.name, "folder": self.folder, "source": self.file, "_written": self._written}

    def place_in(self, run: Path) -> Path:
        """Name the file after its contents, so that the recipe of an older checkpoint still names its own rows."""
        return run / _FOLDER / self._written[1]

    def keep_in(self, run: Path) -> None:
        if (place := self.place_in(run)) == self.file:
            return
        place.parent.mkdir(exist_ok=True)
        sync(draft := Path(shutil.copyfile(self.file, place.with_name(f".{place.name}.partial"))))
        draft.replace(place)
        note = {"paths_from": str(self.folder), "output_dir": str(run)}
        write_atomically(place.with_suffix(".json"), json.dumps(note))


def _remove(path: Path, process: int) -> None:
    if os.getpid() == process:  # A forked worker has a copy of the object, and the run still reads the file.
        path.unlink(missing_ok=True)


def _complaint(rows: Any) -> str | None:
    kind = type(rows).__name__
    if kind == "DataFrame":
        return 'is a DataFrame. Give its rows, as in frame.to_dict("records").'
    if kind in ("DatasetDict", "IterableDatasetDict"):
        return f"has the splits {', '.join(map(str, rows))}. Choose one."
    if isinstance(rows, Mapping):
        return "must be a list with a mapping for each row, and is one mapping."
    if isinstance(rows, str | bytes | Path) or not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")):
        remedy = " Make it one with list(...)." if isinstance(rows, Iterable) and not isinstance(rows, str) else ""
        return f"must be a list with a mapping for each row, not a {kind}.{remedy}"
    return None if len(rows) else "is empty. Give at least one row."


def _as_json(node: Node) -> str:
    """Read a scalar as JSON would, with a number's spelling kept. Whatever JSON lacks, such as 010 or no, is text."""
    if isinstance(node.value, dict):
        members = (f"{json.dumps(key, ensure_ascii=False)}: {_as_json(item)}" for key, item in node.value.items())
        return f"{{{', '.join(members)}}}"
    if isinstance(node.value, list):
        return f"[{', '.join(map(_as_json, node.value))}]"
    if not node.quoted and node.value in NULLS:
        return "null"
    is_json = not node.quoted and _JSON_SCALAR.fullmatch(node.value)
    return node.value if is_json else json.dumps(node.value, ensure_ascii=False)
