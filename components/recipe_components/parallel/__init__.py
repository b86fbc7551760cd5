"""One run on several ranks."""

from recipe_components.parallel.distributed import Distributed

__all__ = ["Distributed"]
