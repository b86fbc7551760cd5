"""Models and tokenizers, and the simplest changes to a model."""

from recipe_components.models.causal_lm import CausalLM
from recipe_components.models.freeze import Freeze
from recipe_components.models.gpt import GPT, GPTModule
from recipe_components.models.recompute import ActivationCheckpointing
from recipe_components.models.tokenizers import ByteTokenizer, Tokenizer

__all__ = ["GPT", "ActivationCheckpointing", "ByteTokenizer", "CausalLM", "Freeze", "GPTModule", "Tokenizer"]
