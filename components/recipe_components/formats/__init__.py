"""Readers of quantized checkpoints. They describe where each matrix lies and how to unpack it, and unpack nothing."""

from recipe_components.formats.checkpoints import dequantized_view as dequantized_view
from recipe_components.formats.checkpoints import quantization_of as quantization_of
