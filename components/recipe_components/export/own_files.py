"""Which files of a result's folder are ours. Only those are deleted when the folder is written again."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError

from recipe_components.data.file_rows import hash_file
from recipe_components.export.base_files import WEIGHTS
from recipe_components.export.config_files import write_json
from recipe_components.export.record import RECORD
from recipe_engine import TrainingError
from recipe_engine.errors import some
from recipe_engine.files import finish_replacing, keep_aside, move_over, published_folder

log = logging.getLogger(__name__)

# The names under which weights were written before the record listed the files.
_EARLY_WEIGHTS = re.compile(
    r"(model|adapter_model|diffusion_pytorch_model|pytorch_lora_weights)(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"
)


@contextmanager
def result_folder(path: Path, had_result: bool = False) -> Iterator[Path]:
    """Give an empty folder that takes the place of `path` once it is whole. The user's files there are moved into it.

    Args:
        had_result: `path` is a run's model/. Otherwise, whatever has come there since it was found empty is the user's.
    """
    with _explained(path), published_folder(path, _retire if had_result else move_over) as folder:
        yield folder
        _list_files(folder)
    if others := sorted(filter(WEIGHTS.search, {entry.name for entry in path.iterdir()} - listed_files(path).keys())):
        log.warning(f"{path} also holds {some(others)}, which the run has not written, and so has not updated.")


def recover_result(path: Path) -> None:
    """Bring back model/, and the user's files in it, if a run was killed while it replaced them."""
    with _explained(path):
        finish_replacing(path, _retire)


def listed_files(folder: Path) -> dict[str, str]:
    """Return the hash of each file that was written, by its path in the folder. It is empty if they are not known."""
    files = _record_in(folder).get("files")
    return files if isinstance(files, dict) else {}


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise TrainingError(f"{path} could not be saved: {error}. Rerun to retry.") from error


def _list_files(folder: Path) -> None:
    files = {name: _digest(folder, name) for name in _files_in(folder)}
    write_json(_record_in(folder) | {"files": files}, folder / RECORD)


def _retire(old: Path, new: Path) -> None:
    if listed := listed_files(old):
        for name in _files_in(old):
            if name in listed and name != RECORD:
                _discard(old, new, name, listed[name])
    else:
        # Of the other files, none can be told from one that the user has edited, so `move_over` keeps what differs.
        kinds = {found[1] for name in listed_files(new) if (found := _EARLY_WEIGHTS.fullmatch(name))}
        for name in _files_in(old):
            if (found := _EARLY_WEIGHTS.fullmatch(name)) and found[1] in kinds:
                (old / name).unlink()
    # The list goes last, since a run that is killed here needs it to go on.
    for entry in sorted(set(old.iterdir()) - {old / RECORD}):
        move_over(entry, new / entry.name)
    if RECORD in listed and RECORD in _files_in(old):
        _discard(old, new, RECORD, listed[RECORD])
    move_over(old, new)


def _discard(old: Path, new: Path, name: str, digest: str) -> None:
    if _digest(old, name) == digest:
        (old / name).unlink()
    else:
        keep_aside(old / name, new / name, "was edited, and the new result does not have your version")
    for parent in Path(name).parents[:-1]:
        with suppress(OSError):
            (old / parent).rmdir()


def _files_in(folder: Path) -> list[str]:
    """List the plain files at any depth. Links are the user's, and so is all that lies behind them."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file() and not path.is_symlink())


def _digest(folder: Path, name: str) -> str:
    if name != RECORD:
        return hash_file(folder / name)
    rest = {key: value for key, value in _record_in(folder).items() if key != "files"}
    return xxhash.xxh3_128_hexdigest(json.dumps(rest).encode())


def _record_in(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(record := json.loads((folder / RECORD).read_bytes()), dict):
            return record
    return {}
