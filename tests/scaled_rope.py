"""Tiny models whose RoPE follows the length of the input."""

from copy import deepcopy

from tests.helpers import ARCHITECTURES
from tests.hybrids import HYBRIDS, tiny_model

LIMIT = 16
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
LONG = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": LIMIT}
LONG |= {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [3.0, 5.0, 7.0, 9.0]}
SMALL = ARCHITECTURES["qwen3"] | {"num_hidden_layers": 2, "pad_token_id": 0, "max_position_embeddings": LIMIT}
MODELS = {
    "llama": SMALL | {"rope_parameters": DYNAMIC},
    "phi3": SMALL | {"rope_parameters": LONG, "max_position_embeddings": 64, "original_max_position_embeddings": LIMIT},
    "gemma3_text": SMALL
    | {"layer_types": ["sliding_attention", "full_attention"], "max_position_embeddings": 24}
    | {"rope_parameters": {"sliding_attention": LONG, "full_attention": DYNAMIC}},
    # It has several positions for each token.
    "qwen3_5_text": HYBRIDS["qwen3_5_text"]
    | {"max_position_embeddings": LIMIT, "rope_parameters": DYNAMIC | {"mrope_section": [2, 1, 1]}},
}


def scaled_rope_model(model_type):
    return tiny_model(model_type, deepcopy(MODELS[model_type]))
