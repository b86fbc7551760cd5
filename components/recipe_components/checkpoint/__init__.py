"""Checkpoints to resume from, and the result to use."""

from recipe_components.checkpoint.checkpointer import Checkpointer
from recipe_components.checkpoint.export import ModelExport

__all__ = ["Checkpointer", "ModelExport"]
