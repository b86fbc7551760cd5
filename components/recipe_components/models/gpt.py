"""A compact GPT in plain torch. It also shows what a model of your own needs for each of the engine's features."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from recipe_components.models.weights import load_weights
from recipe_engine import Mesh, OptionError, Recipe
from recipe_engine.rng import derive_seed

_ROTARY_BASE = 10_000


class GPT:
    """Rotary positions, RMS norms with no weights, normed queries and keys, squared ReLU, and an untied head.

    With `module`, `weights` and `load` it is built on meta, so that swap and sharding never need it whole.

    Args:
        vocab_size: By default, the tokenizer's.
        hidden_size: The width. The MLP is four times as wide.
        num_hidden_layers: The blocks.
        num_attention_heads: Each is `hidden_size` over this wide, which must be even.
    """

    def __init__(
        self,
        mesh: Mesh,
        seed: int,
        tokenizer: Any,
        vocab_size: PositiveInt | None = None,
        hidden_size: PositiveInt = 768,
        num_hidden_layers: PositiveInt = 12,
        num_attention_heads: PositiveInt = 6,
    ) -> None:
        if not (vocab_size or tokenizer):
            raise OptionError("vocab_size", "is needed, because the recipe has no tokenizer to take it from.")
        with torch.device("meta"):
            self.module = GPTModule(vocab_size or len(tokenizer), hidden_size, num_hidden_layers, num_attention_heads)
        self.module.to(mesh.dtype)
        self.weights = _DrawnWeights(self.module, seed)
        self.device = mesh.device

    def load(self, model: nn.Module) -> None:
        load_weights(model, self.weights, self.device)

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        heads = options["num_attention_heads"]
        if options["hidden_size"] % (2 * heads):
            yield OptionError("hidden_size", f"must be a multiple of {2 * heads}, for {heads} heads of an even width.")
        if heads % recipe.axis_sizes["tp_size"]:
            yield OptionError("num_attention_heads", "must be a multiple of distributed.tp_size.")


class _DrawnWeights:
    """Each has a seed of its own, so that its value does not depend on which rank draws it, or when."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        self.shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self.seed = seed

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def locate(self, name: str) -> None:
        return None

    def read(self, name: str) -> Tensor:
        outputs, inputs = self.shapes[name]
        deviation = 1.0 if name == "embedding.weight" else min(1, math.sqrt(outputs / inputs)) / math.sqrt(inputs)
        generator = torch.Generator().manual_seed(derive_seed(self.seed, name))
        return torch.randn(outputs, inputs, generator=generator).mul_(deviation)


class GPTModule(nn.Module):
    """The network of `GPT`. A run's model/model.safetensors is its state dict."""

    tp_plan: ClassVar = {
        **{f"blocks.*.{name}": "colwise" for name in ("attention.query", "attention.key", "attention.value", "mlp.up")},
        **{f"blocks.*.{name}": "rowwise" for name in ("attention.output", "mlp.down")},
    }

    def __init__(self, vocab_size: int, hidden_size: int, num_hidden_layers: int, num_attention_heads: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, hidden_size)
        # Swap, sharding and recomputation work on the members of a list.
        self.blocks = nn.ModuleList(_Block(hidden_size, num_attention_heads) for _ in range(num_hidden_layers))
        self.head = nn.Linear(hidden_size, vocab_size, bias=False)

    def forward(self, input_ids: Tensor) -> Tensor:
        hidden, position_ids = self.embedding(input_ids), torch.arange(input_ids.shape[1], device=input_ids.device)
        for block in self.blocks:
            hidden = block(hidden, position_ids=position_ids)
        return self.head(_normed(hidden))

    # With these two, the objective makes the logits a tile at a time.
    def get_input_embeddings(self) -> nn.Module:
        return self.embedding

    def get_output_embeddings(self) -> nn.Module:
        return self.head


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention, self.mlp = _Attention(width, heads), _MLP(width)

    def forward(self, hidden: Tensor, position_ids: Tensor) -> Tensor:
        hidden = hidden + self.attention(_normed(hidden), position_ids)
        return hidden + self.mlp(_normed(hidden))


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_width = width // heads
        self.query, self.key, self.value, self.output = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, hidden: Tensor, position_ids: Tensor) -> Tensor:
        # The number of heads is left open, because under tensor parallelism a rank has only some.
        query, key, value = (
            layer(hidden).unflatten(2, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        exponents = torch.arange(0, self.head_width, 2, device=hidden.device) / self.head_width
        angles = position_ids[:, None] * _ROTARY_BASE**-exponents
        query, key = (_rotated(_normed(part), angles).to(value.dtype) for part in (query, key))
        return self.output(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))


class _MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down(self.up(hidden).relu().square())


def _normed(states: Tensor) -> Tensor:
    return F.rms_norm(states, states.shape[-1:], eps=1e-6)


def _rotated(states: Tensor, angles: Tensor) -> Tensor:
    (first, second), cosine, sine = states.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cosine - second * sine, second * cosine + first * sine], -1)
