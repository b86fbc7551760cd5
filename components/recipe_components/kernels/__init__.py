"""How a model's arithmetic is carried out."""

from recipe_components.kernels.compile import Compile
from recipe_components.kernels.kernels import Kernels

__all__ = ["Compile", "Kernels"]
