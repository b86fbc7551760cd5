"""From `package.module.Name` or `file.py:Name` to the object that it names."""

import hashlib
import importlib
import importlib.util
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

from recipe_engine.config.own_modules import OURS, import_root, importing_from, make_importable
from recipe_engine.errors import RecipeError, first_line, suggest
from recipe_engine.files import with_home


class Importer:
    """Imports targets, with `folders` importable beside the installed packages.

    Attributes:
        used_folders: Those that supplied a target, which a saved recipe needs in order to run from elsewhere.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = list(dict.fromkeys(folders))
        self.used_folders: list[Path] = []
        self.searched = list(self.folders)
        make_importable(self.searched)

    def resolve(self, name: str) -> Any:
        source, colon, attribute = name.rpartition(":")
        if colon and source.endswith(".py"):
            found, attributes = self._load_file(source), attribute.split(".")
        else:
            with nullcontext() if name.startswith(OURS) else importing_from(self.searched):
                found, attributes = self._load_module(name)
        for attribute in attributes:
            if not hasattr(found, attribute):
                hint = suggest(attribute, _members(found))
                raise RecipeError(f"{source if colon else found.__name__} has no {attribute}.{hint}")
            found = getattr(found, attribute)
        if not callable(found):
            raise RecipeError(f"{name} is not a class or a function.")
        return found

    def _load_module(self, name: str) -> tuple[Any, list[str]]:
        """The longest importable start of a dotted path, and the names after it."""
        parts = name.split(".")
        if len(parts) < 2 or not all(part.isidentifier() for part in parts):
            raise RecipeError(f"`{name}` is neither a dotted path, such as torch.optim.AdamW, nor file.py:Name.")
        module, depth = None, 0
        while depth < len(parts) - 1:
            dotted = ".".join(parts[: depth + 1])
            try:
                module = importlib.import_module(dotted)
            except Exception as error:
                if isinstance(error, ModuleNotFoundError) and error.name == dotted:
                    break
                raise _import_failure(dotted, error) from error
            depth += 1
        if module is None:
            hint = suggest(parts[0], (info.name for info in pkgutil.iter_modules()))
            raise RecipeError(f"there is no module {parts[0]}.{hint} Install it, or put it beside the recipe.")
        if not parts[0].startswith(OURS):
            self._find(parts[0], f"{parts[0]}.py")
        return module, parts[depth:]

    def note_use_of(self, target: Any) -> None:
        """Note the folder from which the program itself has imported a class or a function, unless it is installed."""
        spec = sys.modules[target.__module__].__spec__
        if spec and spec.origin and spec.has_location and _is_users(spec.name, spec.origin):
            folder = import_root(spec.name, Path(spec.origin))
            self.used_folders += [folder] if folder and folder not in self.used_folders else []

    def _find(self, *names: str) -> Path | None:
        for folder in self.folders:
            for path in (folder / with_home(name) for name in names):
                if path.exists():
                    self.used_folders += [] if folder in self.used_folders else [folder]
                    return path.resolve()
        return None

    def _load_file(self, source: str) -> ModuleType:
        path = self._find(source)
        if path is None:
            hint = suggest(source, (file.name for folder in self.folders for file in folder.glob("*.py")))
            raise RecipeError(f"there is no file {source} in the working directory or beside the recipe.{hint}")
        self.searched = list(dict.fromkeys([*self.searched, path.parent]))
        with importing_from(self.searched):
            return self._execute(path, source)

    def _execute(self, path: Path, source: str) -> ModuleType:
        # Its own name lets a spawned data worker import it again; a name that is taken gets a suffix.
        name = path.stem
        rival = importlib.util.find_spec(name) if name.isidentifier() else None
        if rival is None or rival.origin != str(path):
            name += "_" + hashlib.sha256(bytes(path)).hexdigest()[:8]
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec and spec.loader
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[name])
            except Exception as error:
                del sys.modules[name]
                raise _import_failure(source, error) from error
        return sys.modules[name]


def _members(owner: Any) -> list[str]:
    submodules = [info.name for info in pkgutil.iter_modules(getattr(owner, "__path__", []))]
    return [name for name in (*submodules, *dir(owner)) if not name.startswith("_")]


def raised_at(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{frame.filename}:{frame.lineno}"


def is_from_users_code(error: BaseException) -> bool:
    """Tell whether it was raised outside Python's own modules, the installed libraries and ours."""
    frame = list(traceback.walk_tb(error.__traceback__))[-1][0]
    return _is_users(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)


def _is_users(module: str, file: str) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not (is_installed or module.partition(".")[0] in (*sys.stdlib_module_names, *OURS))


def _import_failure(source: str, error: Exception) -> RecipeError:
    if isinstance(error, ModuleNotFoundError) and error.name:
        return RecipeError(f"{source} was found, but it needs {error.name}, which is not installed. Install that.")
    cause = f"{type(error).__name__}: {first_line(error)}"
    return RecipeError(f"{source} was found, but importing it failed at {raised_at(error)} with {cause}.")
