"""Train a model from one YAML recipe."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from recipe_engine.errors import OptionError, RecipeError
from recipe_engine.protocols import Callback, Executor, Logger, Objective, Stage, Transform

if TYPE_CHECKING:
    from recipe_engine.config.loading import load_recipe
    from recipe_engine.launch import run
    from recipe_engine.recipe import BaseRecipe

__all__ = [
    "BaseRecipe",
    "Callback",
    "Executor",
    "Logger",
    "Objective",
    "OptionError",
    "RecipeError",
    "Stage",
    "Transform",
    "load_recipe",
    "run",
]

# Imported on first use, so that `recipe-run --help` does not wait for torch.
_HOMES = {"BaseRecipe": "recipe", "load_recipe": "config.loading", "run": "launch"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
