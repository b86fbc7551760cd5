"""The one place where a model is built, and the object that answers for it."""

from recipe_components.building.builder import build_model
from recipe_components.building.built_model import BuiltModel

__all__ = ["BuiltModel", "build_model"]
