"""A saved recipe as plain data, to compare or to show. Nothing that it names is imported."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from recipe_engine.config.reader import read_file, text_of
from recipe_engine.config.secrets import find_secrets, split_at_secrets
from recipe_engine.config.tree import Findings, from_python
from recipe_engine.errors import RecipeError, first_line

_VARIABLE = re.compile(r"\$\{text:\$\{oc\.env:\w+\}\}|\$\{oc\.env:\w+\}")


def read_saved(path: Path) -> dict[str, Any]:
    read_file(path, Findings())  # For its limits, since the file may be a stranger's.
    try:
        return dict(yaml.safe_load(text_of(path)))
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise RecipeError(f"{path}: this is not a recipe as a run saves it: {first_line(error)}.") from error


def masked(document: dict[str, Any], known: Iterable[str] = ()) -> dict[str, Any]:
    """Put `***` for each secret, be it a variable or one that an earlier release or a user has written there."""
    plain = map_texts(document, lambda text: _VARIABLE.sub("***", text))
    tree = from_python(plain, "a saved recipe")
    secrets = {*find_secrets(tree, tree), *known}

    def hide(value: Any) -> Any:
        if not isinstance(value, str):
            return "***" if type(value) in (int, float) and str(value) in secrets else value
        return "***".join(split_at_secrets(value, secrets)[::2])

    return dict(_map_scalars(plain, hide))


def map_texts(value: Any, convert: Callable[[str], str]) -> Any:
    return _map_scalars(value, lambda item: convert(item) if isinstance(item, str) else item)


def _map_scalars(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {name: _map_scalars(item, convert) for name, item in value.items()}
    return [_map_scalars(item, convert) for item in value] if isinstance(value, list) else convert(value)
