"""Batches that last until their longest reply ends, for a single prompt and for whatever no other way suits."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe_components.lm.decoding.rows import Row
from recipe_components.lm.decoding.sampling import Sampler
from recipe_components.models.blocks import plain_head
from recipe_components.models.info import ModelInfo, fixed_rotation_length, sees_left_padding, text_config
from recipe_engine.mesh import moved_to, sent_to


def longest_independent(model: nn.Module) -> float:
    """Return the length beyond which a batch's longest row would choose the RoPE scaling or the temperature of all."""
    config = text_config(model)
    is_tuned = getattr(config, "attn_temperature_tuning", False)  # Llama 4 counts the padding too.
    return min(fixed_rotation_length(model), config.floor_scale - 1) if is_tuned else fixed_rotation_length(model)


def companions(model: nn.Module, first: Row, others: Sequence[Row], may_pad: bool) -> list[Row]:
    """Return those of the others that can go with the first row without changing any reply."""
    # As they decode, transformers' MiniMax is changed by padding, and its RWKV by the other rows.
    kind = getattr(text_config(model), "model_type", "")
    if first.media or kind == "rwkv" or not ModelInfo(model).generation_config:
        return []
    may_pad = may_pad and "position_ids" in signature(model.forward).parameters and not sees_left_padding(model)
    most_padded = longest_independent(model) if may_pad and kind != "minimax" else 0

    def key(row: Row) -> Hashable:
        return row.room, None if row.greatest_length <= most_padded else len(row.prompt)

    return [row for row in others if not row.media and key(row) == key(first)]


def finish(rows: Sequence[Row], sampler: Sampler) -> None:
    """Decode rows that are each other's `companions` to their ends."""
    if ModelInfo(sampler.model).generation_config:
        _by_transformers(rows, sampler)
    else:
        _without_cache(rows[0], sampler)


def _by_transformers(rows: Sequence[Row], sampler: Sampler) -> None:
    """`generate` knows how to call any of its models. It is left no choice of tokens, so it needs no config."""
    model: Any = sampler.model
    device = sampler.mesh.device

    def choose(tokens: Tensor, logits: Tensor) -> Tensor:
        if places := [place for place, row in enumerate(rows) if not row.is_finished]:
            going = [rows[place] for place in places]
            sampler.extend(going, sampler.choose(going, logits[sent_to(torch.tensor(places), device)]))
        latest = sent_to(torch.tensor([row.tokens[-1:] for row in rows]), device)
        return torch.zeros_like(logits).scatter_(1, latest, 1.0)

    def are_finished(tokens: Tensor, logits: Any, **others: Any) -> Tensor:
        return sent_to(torch.tensor([row.is_finished for row in rows]), device)

    if hasattr(model, "unshard"):  # Images are encoded before the first call, at which FSDP would gather.
        model.unshard()
    with _blank_generation_configs(model):
        model.generate(
            **moved_to(_padded_on_the_left(rows), device),
            max_new_tokens=rows[0].room,
            logits_processor=[choose],
            stopping_criteria=[are_finished],
            use_cache=True,
            disable_compile=True,
            synced_gpus=sampler.mesh.splits_model,
        )


def _padded_on_the_left(rows: Sequence[Row]) -> dict[str, Any]:
    tokens = [torch.tensor([row.prompt]) for row in rows]
    gaps = [max(own.shape[1] for own in tokens) - own.shape[1] for own in tokens]
    padded = [F.pad(own, (gap, 0), value=int(own[0, 0])) for own, gap in zip(tokens, gaps, strict=True)]
    masks = [F.pad(torch.ones_like(own), (gap, 0)) for own, gap in zip(tokens, gaps, strict=True)]
    return {**rows[0].media, "input_ids": torch.cat(padded), "attention_mask": torch.cat(masks)}


@contextmanager
def _blank_generation_configs(model: nn.Module) -> Iterator[None]:
    """A model that sees images may leave `generate` to the language model inside it, which has a config too."""
    from transformers import GenerationConfig

    configs: dict[Any, Any] = {own: vars(own).get("generation_config") for own in model.modules()}
    configs = {module: config for module, config in configs.items() if config}
    try:
        for module in configs:
            module.generation_config = GenerationConfig()
        yield
    finally:
        for module, config in configs.items():
            module.generation_config = config


def _without_cache(row: Row, sampler: Sampler) -> None:
    model, settings = sampler.model, sampler.settings
    with ExitStack() as hooks:
        if head := plain_head(model):  # Only the last position's logits are of use.
            hooks.enter_context(head.register_forward_pre_hook(lambda _, args: args[0][..., -1:, :]))
        while not row.is_finished:
            shown = torch.tensor([(row.prompt + row.tokens)[-(settings.context or 0) :]])
            output = model(input_ids=sent_to(shown, sampler.mesh.device))
            logits = getattr(output, "logits", output)[:, -1, : settings.vocabulary]
            sampler.extend([row], sampler.agreed(sampler.choose([row], logits)))
