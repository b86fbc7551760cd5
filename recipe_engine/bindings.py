"""The engine imports no component. What it needs of them it names as text, as it does the slots' default targets."""

import pkgutil
from typing import Any

COMPONENTS = "recipe_components"


def from_components(name: str) -> Any:
    """Import a name such as `building:build_model`, or a module such as `commands.plan`."""
    return pkgutil.resolve_name(f"{COMPONENTS}.{name}")
