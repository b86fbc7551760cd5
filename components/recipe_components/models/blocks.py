"""Finds the repeated blocks of a model."""

from torch import nn

from recipe_engine.errors import OptionError


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The members of the model's largest list of modules, by name and in order."""
    lists = {
        name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList | nn.Sequential)
    }
    if not lists:
        raise OptionError("", "works on repeated blocks, and the model has none. Keep them in an nn.ModuleList.")
    # Of equals the first wins, and that is the outermost.
    name = max(lists, key=lambda key: sum(parameter.numel() for parameter in lists[key].parameters()))
    return {f"{name}.{index}".lstrip("."): block for index, block in lists[name].named_children()}


def plain_head(model: nn.Module) -> nn.Linear | None:
    """The layer that makes the logits, if it is a bare linear one."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if hasattr(head, "modules_to_save"):  # peft trains a copy.
        head = head.modules_to_save["default"]  # type: ignore[union-attr]
    return head if type(head) is nn.Linear and not has_hooks(head) else None


def has_hooks(module: nn.Module) -> bool:
    """Whether something watches or changes the module's calls, so that no shortcut may go around it."""
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
