"""How well a model does a task: its replies to many rows, their scores, and how sure those are."""

from recipe_components.evaluation.evaluator import Evaluator
from recipe_components.evaluation.leaks import PromptLeaks

__all__ = ["Evaluator", "PromptLeaks"]
