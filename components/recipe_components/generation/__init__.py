"""Text from a model: while it trains, and from a run's result."""

from recipe_components.generation.samples import SampleText

__all__ = ["SampleText"]
