"""Where metrics go."""

from recipe_components.loggers.console import Console
from recipe_components.loggers.jsonl import JSONL
from recipe_components.loggers.trackers import MLflow, TensorBoard, WandB

__all__ = ["JSONL", "Console", "MLflow", "TensorBoard", "WandB"]
