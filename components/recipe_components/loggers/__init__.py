"""Where metrics go."""

from recipe_components.loggers.console import Console
from recipe_components.loggers.jsonl import JSONL

__all__ = ["JSONL", "Console"]
