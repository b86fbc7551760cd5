"""Training with only a few of the model's blocks in memory."""

from recipe_components.swap.layer_swap import LayerSwap

__all__ = ["LayerSwap"]
