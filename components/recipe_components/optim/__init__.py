"""What the optimizer is given."""

from recipe_components.optim.param_groups import ParamGroups

__all__ = ["ParamGroups"]
