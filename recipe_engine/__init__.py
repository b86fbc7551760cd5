"""Train a model from one YAML recipe."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recipe_engine.abilities import Sample
    from recipe_engine.config.loading import load_recipe
    from recipe_engine.config.spec import Recipe
    from recipe_engine.declarations import ContextLength
    from recipe_engine.errors import NoEffect, OptionError, RecipeError, TrainingError
    from recipe_engine.launch import run
    from recipe_engine.mesh import Mesh
    from recipe_engine.metrics import Metrics
    from recipe_engine.protocols import (
        ENDLESS,
        Batch,
        Callback,
        Executor,
        Filler,
        Loader,
        Logger,
        Objective,
        Purpose,
        Rollouts,
        Span,
        Stage,
        Transform,
    )
    from recipe_engine.recipe import BaseRecipe
    from recipe_engine.result import Result
    from recipe_engine.void import Void
    from recipe_engine.whole_step import WholeStep

__all__ = [
    "ENDLESS",
    "BaseRecipe",
    "Batch",
    "Callback",
    "ContextLength",
    "Executor",
    "Filler",
    "Loader",
    "Logger",
    "Mesh",
    "Metrics",
    "NoEffect",
    "Objective",
    "OptionError",
    "Purpose",
    "Recipe",
    "RecipeError",
    "Result",
    "Rollouts",
    "Sample",
    "Span",
    "Stage",
    "TrainingError",
    "Transform",
    "Void",
    "WholeStep",
    "load_recipe",
    "run",
]

# Imported on first use, so that `recipe-run --help` does not wait for torch, and Ctrl-C is taken care of at once.
_HOMES = {
    **dict.fromkeys(__all__, "protocols"),
    **dict.fromkeys(("NoEffect", "OptionError", "RecipeError", "TrainingError"), "errors"),
    "BaseRecipe": "recipe",
    "ContextLength": "declarations",
    "Mesh": "mesh",
    "Metrics": "metrics",
    "Recipe": "config.spec",
    "Result": "result",
    "Sample": "abilities",
    "Void": "void",
    "WholeStep": "whole_step",
    "load_recipe": "config.loading",
    "run": "launch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
