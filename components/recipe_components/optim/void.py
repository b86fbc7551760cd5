"""Options of an optimizer that have no effect, unless a parameter group gives them one."""

from collections.abc import Callable, Mapping
from typing import Any

from recipe_engine import Recipe, Void


def void_in_every_group(*options: str, when: Callable[[Mapping[str, Any]], object], reason: str) -> Void:
    """`when` is asked of the optimizer's own options, and of each group's."""

    def holds(own: Mapping[str, Any], recipe: Recipe) -> bool:
        named = recipe.specs["param_groups"].options.values() if "param_groups" in recipe.specs else ()
        return bool(when(own)) and all(when({**own, **group}) for group in named if isinstance(group, dict))

    return Void(*options, when=holds, reason=reason)
