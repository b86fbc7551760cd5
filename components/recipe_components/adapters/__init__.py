"""Small trainable additions to a frozen model, and noise on its embeddings."""

from recipe_components.adapters.lora import LoRA
from recipe_components.adapters.neftune import NEFTune

__all__ = ["LoRA", "NEFTune"]
