"""Checkpoints to resume from, and the result to use."""

from recipe_components.checkpoint.checkpointer import Checkpointer
from recipe_components.checkpoint.export import ModelExport
from recipe_components.checkpoint.export_command import export_checkpoint

__all__ = ["Checkpointer", "ModelExport", "export_checkpoint"]
