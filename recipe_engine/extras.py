"""Optional libraries, and the extra to install when one is missing."""

from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from recipe_engine.errors import OptionError


def missing_extra(module: object, extra: str) -> str:
    """The rest of a sentence that starts with whatever needs the module."""
    remedy = f"Install the extra: run `pip install '.[{extra}]'` in the project's folder."
    return f"needs {module}, which is not installed. {remedy}"


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise OptionError("", missing_extra(error.name, extra)) from error


def first_missing(modules: Iterable[str]) -> str | None:
    """Find the first module that is not installed, without importing any, which takes seconds."""
    # A folder such as wandb/ or datasets/ in the working directory is found too, but it has no origin.
    return next((name for name in modules if not getattr(find_spec(name), "origin", None)), None)
