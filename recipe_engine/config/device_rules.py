"""Refuses components that the device cannot run, before anything is loaded."""

from collections.abc import Iterable, Iterator

import torch

from recipe_engine.bindings import from_components
from recipe_engine.config.spec import Recipe, Spec


def device_type(recipe: Recipe) -> str:
    """Return the type of device that the recipe names, or under `auto` the one that it would get on this machine."""
    if recipe.device != "auto":
        return recipe.device.partition(":")[0]
    is_alone = all(size == 1 for size in recipe.axis_sizes.values())
    return "cuda" if torch.cuda.device_count() else "mps" if is_alone and torch.backends.mps.is_available() else "cpu"


def problems_on(device: str, slots: Iterable[Spec]) -> Iterator[str]:
    """Yield a message for each component, nested ones too, that cannot run on this type of device."""
    for spec in (member for slot in slots for member in slot.family):
        yield from map(spec.place, from_components("conventions:check_device")(spec, device))
        if spec.info.check_device:
            yield from map(spec.place, spec.info.check_device(spec.settings, device))
