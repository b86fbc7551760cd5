"""Gives each recipe the user's modules as they are now, whatever an earlier recipe in this process has imported.

Python keeps a module by its name alone. Two recipes may each have a `metrics.py` beside them, and in a notebook one
file is edited between two runs. What the program has imported by itself is left as it is.
"""

import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

OURS = ("recipe_engine", "recipe_components")


class _Imported(NamedTuple):
    module: ModuleType
    folder: Path
    file: Path
    stamp: tuple[int, int] | None


_added_folders: list[str] = []
_imported: dict[str, _Imported] = {}


@contextmanager
def importing_from(folders: Sequence[Path]) -> Iterator[None]:
    make_importable(folders)
    # A folder's modules go together, since they may have imported each other.
    stale = {own.folder for own in _imported.values() if _is_stale(own, folders)}
    for name in [name for name, own in _imported.items() if own.folder in stale]:
        _forget(name)
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - before:
            _note(name, folders)


def make_importable(folders: Sequence[Path]) -> None:
    """Put them last, so that a stray tokenize.py cannot shadow a library, but before those of earlier recipes."""
    programs, earlier = sys.path[::-1], [folder for folder in _added_folders if folder in sys.path]
    for folder in earlier:
        programs.remove(folder)
    _added_folders[:] = [folder for folder in dict.fromkeys([*map(str, folders), *earlier]) if folder not in programs]
    sys.path[:] = [*reversed(programs), *_added_folders]
    importlib.invalidate_caches()


def _note(name: str, folders: Sequence[Path]) -> None:
    spec = vars(module).get("__spec__") if isinstance(module := sys.modules[name], ModuleType) else None
    if spec is None or name.startswith(OURS):
        return
    place = spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), "")
    file = Path(place)
    if (folder := import_root(name, file)) and folder in folders:
        _imported[name] = _Imported(module, folder, file, _stamp(file))


def import_root(name: str, file: Path) -> Path | None:
    """Return the folder on `sys.path` that gives a module its name. A .venv's libraries are not its project's."""
    depth = name.count(".") + (file.stem == "__init__")
    return file.parents[depth] if depth < len(file.parents) else None


def _is_stale(own: _Imported, folders: Sequence[Path]) -> bool:
    if own.stamp is None:  # A package without a file of its own.
        return False
    rivals = (folder / own.file.relative_to(own.folder) for folder in folders)
    found = next((file for file in rivals if file.is_file()), None)
    return found is not None and (found != own.file or _stamp(found) != own.stamp)


def _forget(name: str) -> None:
    own = _imported.pop(name)
    if sys.modules.get(name) is own.module:
        del sys.modules[name]
    # Python judges its compiled copy by whole seconds, and would miss a quick edit.
    if _stamp(own.file) != own.stamp and own.module.__spec__ and own.module.__spec__.cached:
        with suppress(OSError):
            Path(own.module.__spec__.cached).unlink()


def _stamp(file: Path) -> tuple[int, int] | None:
    return (file.stat().st_mtime_ns, file.stat().st_size) if file.is_file() else None
