"""Training with weights or arithmetic in fewer bits."""

from recipe_components.quantization.fp8 import FP8
from recipe_components.quantization.qat import QAT
from recipe_components.quantization.qlora import BitsAndBytes

__all__ = ["FP8", "QAT", "BitsAndBytes"]
