"""Continues prompts token by token."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe_components.data.examples import BadRow
from recipe_components.lm.fused_attention import without_cudnn
from recipe_components.models.blocks import plain_head, replaced_forward
from recipe_components.models.info import (
    ModelInfo,
    fixed_rotation_length,
    head_of,
    position_limit,
    sees_left_padding,
    text_config,
    token_list,
)
from recipe_components.models.placement import is_offloaded
from recipe_components.models.token_rows import rows_in
from recipe_components.storage.tensor_files import PIECE_ELEMENTS
from recipe_engine import Mesh
from recipe_engine.mesh import moved_to

# Token ids, or the model's arguments for one row, such as a processor makes of a text with images.
Prompt = Sequence[int] | Mapping[str, Any]


@dataclass(frozen=True)
class GenerationSettings:
    """How prompts are continued.

    Attributes:
        max_new_tokens: Where a reply is cut off.
        temperature: At 0, decoding is greedy.
        stop_tokens: Tokens that end a reply, besides those of the model's generation config.
        batch_size: The most prompts that go through the model together.
        context: How many of the latest tokens a model with no KV cache is shown. By default, all.
        vocabulary: How many tokens such a model may choose from, if its head is padded beyond the tokenizer's.
    """

    max_new_tokens: int = 256
    temperature: float = 0.0
    stop_tokens: Collection[int] = ()
    batch_size: int = 32
    context: int | None = None
    vocabulary: int | None = None


class Completion(NamedTuple):
    """The new tokens, of which the last is a stop token unless the reply was cut off."""

    tokens: list[int]
    is_cut: bool


@torch.no_grad()
def generate(
    model: Any, mesh: Mesh, prompts: Sequence[Prompt], settings: GenerationSettings, streamer: Any = None
) -> list[Completion]:
    """Continue each prompt as it would be continued alone. Ranks that share a model must all make the same call.

    Args:
        streamer: For a single prompt, an object like those of transformers, which gets each token as it comes.
    """
    rows = [own if isinstance(own, Mapping) else {"input_ids": torch.as_tensor(own)[None]} for own in prompts]
    stops = stop_tokens_for(model, settings.stop_tokens)
    completions: dict[int, Completion] = {}
    decode = _with_cache if ModelInfo(model).generation_config else _without_cache
    with head_in_tiles(model), mesh.autocast(), without_cudnn():
        for count, numbers in _batches(model, rows, settings):
            inputs = moved_to(_padded_on_the_left([rows[number] for number in numbers]), mesh.device)
            with _at_rest(model):
                new = decode(model, mesh, inputs, replace(settings, max_new_tokens=count, stop_tokens=stops), streamer)
            completions |= {number: _until_stop(own, stops) for number, own in zip(numbers, new.tolist(), strict=True)}
    return [completions[number] for number in range(len(rows))]


def stop_tokens_for(model: nn.Module, further: Collection[int | None]) -> list[int]:
    config = ModelInfo(model).generation_config
    own = token_list(config.eos_token_id if config else None)
    return sorted({token for token in (*own, *further) if token is not None})


def room_after(length: int, model: nn.Module, wanted: int) -> int:
    """Return how many of the wanted tokens can follow a prompt of this length."""
    if (positions := position_limit(model)) and length >= positions:
        raise BadRow(f"the text has {length:,} tokens, and the model only {positions:,} positions. Shorten it.")
    return min(wanted, positions - length) if positions else wanted


def _batches(
    model: nn.Module, rows: Sequence[Mapping[str, Any]], settings: GenerationSettings
) -> Iterator[tuple[int, list[int]]]:
    """Yield the prompts that can go together without changing each other's replies, with the room that they have."""
    # As they decode, transformers' MiniMax is changed by padding, and its RWKV by the other rows.
    kind = getattr(text_config(model), "model_type", "")
    may_pad = "position_ids" in signature(model.forward).parameters and not sees_left_padding(model)
    may_batch = ModelInfo(model).generation_config and kind != "rwkv"
    # Beyond this length, the longest row would choose the RoPE scaling of all.
    most_padded = fixed_rotation_length(model) if may_pad and kind != "minimax" else 0
    groups = defaultdict(list)
    for number, row in sorted(enumerate(rows), key=lambda item: item[1]["input_ids"].shape[1]):
        length = row["input_ids"].shape[1]
        is_alone = row.keys() - {"input_ids", "attention_mask"} or not may_batch
        room = room_after(length, model, settings.max_new_tokens)
        groups[room, None if length + room <= most_padded else length, number if is_alone else None].append(number)
    for (room, *_), numbers in groups.items():
        for start in range(0, len(numbers), settings.batch_size):
            yield room, numbers[start : start + settings.batch_size]


def _padded_on_the_left(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each row is padded with its own first token, since a repetition penalty looks at the padding too."""
    tokens = [row["input_ids"] for row in rows]
    gaps = [max(own.shape[1] for own in tokens) - own.shape[1] for own in tokens]
    padded = [F.pad(own, (gap, 0), value=int(own[0, 0])) for own, gap in zip(tokens, gaps, strict=True)]
    masks = [F.pad(torch.ones_like(own), (gap, 0)) for own, gap in zip(tokens, gaps, strict=True)]
    return {**rows[0], "input_ids": torch.cat(padded), "attention_mask": torch.cat(masks)}


def _with_cache(model: Any, mesh: Mesh, inputs: dict[str, Any], settings: GenerationSettings, streamer: Any) -> Tensor:
    sampling = {"temperature": settings.temperature} if settings.temperature else {}
    if hasattr(model, "unshard"):  # Images are encoded before the first call, at which FSDP would gather.
        model.unshard()
    tokens = model.generate(
        **inputs,
        **sampling,
        do_sample=bool(sampling),
        max_new_tokens=settings.max_new_tokens,
        max_length=None,
        eos_token_id=list(settings.stop_tokens) or None,
        pad_token_id=next(iter(settings.stop_tokens), 0),
        num_beams=1,
        use_cache=True,
        disable_compile=True,
        return_dict_in_generate=False,
        synced_gpus=mesh.splits_model,
        streamer=streamer,
    )
    return tokens[:, inputs["input_ids"].shape[1] :]


def _without_cache(
    model: nn.Module, mesh: Mesh, inputs: dict[str, Any], settings: GenerationSettings, streamer: Any
) -> Tensor:
    tokens, show = inputs["input_ids"], streamer.put if streamer else lambda tokens: None
    show(tokens)
    with ExitStack() as hooks:
        if head := plain_head(model):  # Only the last position's logits are of use.
            hooks.enter_context(head.register_forward_pre_hook(lambda _, args: args[0][..., -1:, :]))
        for _ in range(settings.max_new_tokens):
            output = model(input_ids=tokens[:, -(settings.context or 0) :])
            logits, heat = getattr(output, "logits", output)[0, -1, : settings.vocabulary].float(), settings.temperature
            token = int((logits / heat).softmax(0).multinomial(1) if heat else logits.argmax())
            # A rank that rounded its way to another token could stop alone, and leave the rest waiting.
            token = mesh.ranks.gather(token)[0] if mesh.splits_model else token
            show(new := tokens.new_tensor([[token]]))
            tokens = torch.cat([tokens, new], 1)
            if token in settings.stop_tokens:
                break
    if streamer:
        streamer.end()
    return tokens[:, inputs["input_ids"].shape[1] :]


def _until_stop(tokens: list[int], stops: Collection[int]) -> Completion:
    end = next((place for place, token in enumerate(tokens, 1) if token in stops), None)
    return Completion(tokens[:end], end is None)


@contextmanager
def _at_rest(model: nn.Module) -> Iterator[None]:
    """Use evaluation mode, and undo what modules keep of their inputs, such as a rotation scaled to the length."""
    before = [(module, dict(vars(module)), dict(module._buffers)) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, attributes, buffers in before:
            vars(module).update(attributes)
            module._buffers.update(buffers)


@contextmanager
def head_in_tiles(model: nn.Module) -> Iterator[None]:
    """A plain call would read a swapped head whole, and it is larger than any block."""
    head = head_of(model)
    with ExitStack() as stack:
        for layer in head.modules() if head else ():
            if type(layer) is nn.Linear and is_offloaded(layer.weight):
                product, rows = partial(_product_in_tiles, layer), rows_in(layer)
                stack.enter_context(replaced_forward(layer, partial(rows.project, layer, product) if rows else product))
        yield


def _product_in_tiles(layer: nn.Linear, hidden: Tensor) -> Tensor:
    rows = max(PIECE_ELEMENTS // layer.in_features, 1)
    starts = range(0, layer.out_features, rows)
    logits = torch.cat([F.linear(hidden, layer.weight[start : start + rows]) for start in starts], -1)
    return logits if layer.bias is None else logits + layer.bias.to(logits.dtype)
