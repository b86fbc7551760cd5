"""How micro-batches pass through the model."""

from recipe_components.execution.choice import executor_for_layout
from recipe_components.execution.sequential import SequentialExecutor

__all__ = ["SequentialExecutor", "executor_for_layout"]
