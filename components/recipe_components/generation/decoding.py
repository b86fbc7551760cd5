"""Runs a model token by token."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from recipe_components.data.examples import BadRow
from recipe_components.generation.swapped import heads_in_tiles
from recipe_components.generation.text_stream import TextStream
from recipe_components.models.blocks import plain_head
from recipe_components.models.parts import text_config
from recipe_engine.config.spec import Recipe
from recipe_engine.mesh import Mesh


class Reply(NamedTuple):
    text: str
    is_cut: bool


@dataclass
class Decoder:
    """Ranks that share a model must all make the same calls.

    Attributes:
        stop_tokens: Those that the taught replies end with. The model's and the tokenizer's own also stop it.
        temperature: At 0, the likeliest token is taken.
        context: How many of the latest tokens a model without `generate` is shown. By default, all.
    """

    model: Any
    tokenizer: Any
    mesh: Mesh
    stop_tokens: Collection[int]
    max_new_tokens: int
    temperature: float
    context: int | None = None

    @torch.no_grad()
    def reply(self, inputs: Mapping[str, Any], is_plain: bool, show: Callable[[str], None] | None = None) -> Reply:
        """`show` gets the text piece by piece, as it comes."""
        count, stops = min(self.max_new_tokens, room_after(inputs, self.model)), self._stops()
        stream = TextStream(self.tokenizer, stops, is_plain, show)
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to(self.mesh.device), dict(inputs))
        with _at_rest(self.model), heads_in_tiles(self.model), self.mesh.autocast():
            decode = self._by_transformers if hasattr(self.model, "generation_config") else self._without_cache
            decode(inputs, count, stops, stream)
        return Reply(stream.text, not stream.has_stopped)

    def _stops(self) -> list[int]:
        own = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        tokens = {*(own if isinstance(own, list) else [own]), self.tokenizer.eos_token_id, *self.stop_tokens}
        return sorted(tokens - {None})

    def _by_transformers(self, inputs: dict[str, Any], count: int, stops: list[int], stream: TextStream) -> None:
        sampling = {"temperature": self.temperature} if self.temperature else {}
        if hasattr(self.model, "unshard"):  # Images are encoded before the first call, at which FSDP would gather.
            self.model.unshard()
        self.model.generate(
            **inputs,
            **sampling,
            do_sample=bool(sampling),
            max_new_tokens=count,
            max_length=None,
            eos_token_id=stops or None,
            pad_token_id=next(iter(stops), 0),
            num_beams=1,
            use_cache=True,
            disable_compile=True,
            synced_gpus=self.mesh.splits_model,
            streamer=stream,
        )

    def _without_cache(self, inputs: dict[str, Any], count: int, stops: list[int], stream: TextStream) -> None:
        stream.put(tokens := inputs["input_ids"])
        with ExitStack() as hooks:
            if head := plain_head(self.model):  # Only the last position's logits are of use.
                hooks.enter_context(head.register_forward_pre_hook(lambda _, args: args[0][..., -1:, :]))
            while count and not stream.has_stopped:
                output = self.model(input_ids=tokens[:, -(self.context or 0) :])
                # A vocabulary may be padded beyond the tokenizer's.
                token = self._chosen(getattr(output, "logits", output)[0, -1, : len(self.tokenizer)].float())
                stream.put(new := tokens.new_tensor([[token]]))
                tokens, count = torch.cat([tokens, new], 1), count - 1
        stream.end()

    def _chosen(self, logits: Tensor) -> int:
        token = int((logits / self.temperature).softmax(0).multinomial(1) if self.temperature else logits.argmax())
        # A rank that rounded its way to another token could stop alone, and leave the rest waiting.
        return self.mesh.ranks.gather(token)[0] if self.mesh.splits_model else token


def room_after(inputs: Mapping[str, Any], model: nn.Module) -> int:
    """How many tokens can follow. Rotary positions go on past the trained length, and a table of learned ones ends."""
    config, length = text_config(model), inputs["input_ids"].shape[1]
    positions = getattr(config, "max_position_embeddings", None)
    if not positions or positions < 0 or getattr(config, "rope_parameters", None):
        return sys.maxsize
    if length >= positions:
        raise BadRow(f"the text has {length:,} tokens, and the model only {positions:,} positions. Shorten it.")
    return positions - length


def context_of(recipe: Recipe) -> int | None:
    """The length of pretraining's examples. The model has never seen tokens that are further apart."""
    lengths = ((spec.defaults | spec.options).get("sequence_length") for spec in recipe.specs["dataset"].family)
    return max(filter(None, lengths), default=None)


@contextmanager
def _at_rest(model: nn.Module) -> Iterator[None]:
    """In evaluation mode. What modules keep of their inputs, such as a rotation scaled to the length, is undone."""
    before = [(module, dict(vars(module)), dict(module._buffers)) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, attributes, buffers in before:
            vars(module).update(attributes)
            module._buffers.update(buffers)
