"""Attention within each example, offered to transformers models through their own extension point."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from recipe_components.lm.blockwise_attention import Rule
from recipe_components.lm.fused_attention import kernel_for
from recipe_components.lm.layout import Layout
from recipe_components.models.passes import keep_per_pass
from recipe_components.parallel.collectives import gathered
from recipe_engine.mesh import arithmetic_dtype

_NAME = "recipe_run_per_example"
_HARMLESS_TENSORS = ("position_ids", "cache_position")
_offered_to: WeakSet[nn.Module] = WeakSet()


class Unsupported(Exception):
    """The model asks more of attention than a `Rule` can say."""


@dataclass(frozen=True)
class _Mask:
    """Travels through the model in place of a mask."""

    window: int | None
    is_plain: bool


def offer_attention(model: nn.Module) -> bool:
    """Have each later call with an `example_layout` use our attention, and any other call the model's own."""
    if not (hasattr(model, "_can_set_attn_implementation") and model._can_set_attn_implementation()):  # type: ignore[operator]
        return False
    if model in _offered_to:
        return True
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

    _offered_to.add(model)
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _describe_mask)
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    for module in parts:
        # Also those of the models inside it, for which it may make the masks.
        switch = _Switch([own.config for own in module.modules() if own in parts])
        module.register_forward_pre_hook(switch.choose, with_kwargs=True)
        module.register_forward_hook(switch.put_back)
    return True


class _Switch:
    """Leaves the choice as the last call with gradients made it, since recomputation runs its blocks again."""

    def __init__(self, configs: list[Any]) -> None:
        self.configs = configs
        self.usual = self.before = self.chosen
        keep_per_pass(self, "chosen", "before")

    @property
    def chosen(self) -> list[str]:
        return [config._attn_implementation for config in self.configs]

    @chosen.setter
    def chosen(self, names: list[str]) -> None:
        for config, name in zip(self.configs, names, strict=True):
            config._attn_implementation_internal = name

    def choose(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.before = self.chosen
        self.chosen = [_NAME] * len(self.configs) if "example_layout" in kwargs else self.usual

    def put_back(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.is_grad_enabled():
            self.chosen = self.before


def _describe_mask(config: Any, local_size: int | None = None, use_vmap: bool = False, **ignored: Any) -> _Mask:
    """transformers asks for vmap when the model adds a rule of its own, and gives a size for windows and chunks."""
    is_chunked = local_size is not None and getattr(config, "attention_chunk_size", None) is not None
    return _Mask(local_size, getattr(config, "is_causal", True) and not use_vmap and not is_chunked)


@torch.compiler.disable
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    example_layout: Layout | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    extras = [name for name, item in others.items() if isinstance(item, Tensor) and name not in _HARMLESS_TENSORS]
    if extras or example_layout is None or not (isinstance(attention_mask, _Mask) and attention_mask.is_plain):
        raise Unsupported(f"it uses {extras[0]}" if extras else "it has a mask of its own")
    rule = Rule(query.shape[-1] ** -0.5 if scaling is None else scaling, attention_mask.window, softcap, dropout)
    dtype = arithmetic_dtype(query)
    query, key, value = (part.squeeze(0).to(dtype) for part in (query, key, value))
    if example_layout.group:
        both = gathered(torch.cat([key, value], 2), example_layout.group).transpose(0, 1).flatten(1, 2)
        key, value = both.split([key.shape[2], value.shape[2]], 2)
    if example_layout.shares_tokens:
        key, value = (part.index_select(1, example_layout.paths) for part in (key, value))
    kernel = kernel_for(query, value, example_layout, rule)
    return kernel(query, key, value, example_layout, rule).unsqueeze(0), None
