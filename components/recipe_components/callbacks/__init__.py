"""Things done between the parts of a step."""

from recipe_components.callbacks.grad_norm import ClipGradNorm, GradNorm

__all__ = ["ClipGradNorm", "GradNorm"]
