"""Finds the parts of a model: its repeated blocks and its head."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from recipe_components.models.info import ModelInfo, head_of
from recipe_components.models.names import select
from recipe_components.models.packed_layers import packed_forms
from recipe_engine import OptionError

# A list with less than this share of the largest one's parameters is a small part, such as a projector.
_LEAST_SHARE = 0.02


def find_blocks(model: nn.Module, patterns: Sequence[str] | None = None) -> dict[str, nn.Module]:
    """Return the blocks by name and in order: the outermost modules that match, or else those of each large list.

    With no patterns given, the model's own `block_patterns` count.
    """
    patterns = patterns or ModelInfo(model).block_patterns
    modules = dict(model.named_modules())
    if patterns:
        names = outermost(select(patterns, modules, "blocks"))
    else:
        lists = [name for name, module in modules.items() if _is_list(module)]
        sizes = {name: sum(item.numel() for item in modules[name].parameters()) for name in outermost(lists)}
        names = [name for name, size in sizes.items() if size > _LEAST_SHARE * max(sizes.values())]
    if not names:
        raise OptionError("", "works on repeated blocks, and the model has none. Keep them in an nn.ModuleList.")
    blocks: dict[nn.Module, str] = {}
    for name in names:
        for own_name, block in callable_members(name, modules[name], is_list=not patterns):
            blocks.setdefault(block, own_name)
    return {name: block for block, name in blocks.items()}


def outermost(names: Sequence[str]) -> list[str]:
    """Leave out the names that lie within another. Each must come after the one that it lies within."""
    kept: list[str] = []
    for name in names:
        if not kept or not (kept[-1] == "" or name.startswith(f"{kept[-1]}.")):
            kept.append(name)
    return kept


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 0


def callable_members(name: str, module: nn.Module, is_list: bool = False) -> Iterator[tuple[str, nn.Module]]:
    if is_list or isinstance(module, nn.ModuleList | nn.ModuleDict):
        for index, member in module.named_children():
            yield from callable_members(f"{name}.{index}".lstrip("."), member)
    elif any(True for _ in module.parameters()):
        yield name, module


def plain_head(model: nn.Module) -> nn.Linear | None:
    """The layer that makes the logits, if it is a bare linear one."""
    head: Any = head_of(model)
    if hasattr(head, "modules_to_save"):  # peft trains a copy.
        head = head.modules_to_save["default"]
    return head if type(head) is nn.Linear and not has_hooks(head) else None


def weight_counts(model: nn.Module) -> dict[Tensor, int]:
    """Count the weights that each parameter stands for. That of a quantized layer holds bytes."""
    packed = {parameter: math.prod(form.shape) for parameter, form in packed_forms(model).items()}
    return {parameter: packed.get(parameter, parameter.numel()) for parameter in model.parameters()}


def has_hooks(module: nn.Module) -> bool:
    """Tell whether something watches or changes the module's calls, so that no shortcut may go around it."""
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


@contextmanager
def replaced_forward(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    usual, module.forward = module.forward, forward
    try:
        yield
    finally:
        module.forward = usual
