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
