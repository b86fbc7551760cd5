"""How micro-batches pass through the model."""

from recipe_components.execution.sequential import SequentialExecutor

__all__ = ["SequentialExecutor"]
