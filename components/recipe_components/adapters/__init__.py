"""Small trainable additions to a frozen model."""

from recipe_components.adapters.lora import LoRA

__all__ = ["LoRA"]
