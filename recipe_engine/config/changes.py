"""How a recipe differs from the one that a run was started with."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from recipe_engine.config.slots import GROUPS, slot_at
from recipe_engine.config.spec import Recipe
from recipe_engine.config.writer import to_yaml


@dataclass(frozen=True)
class Change:
    """One difference. It is safe if a run can go on under it without becoming another experiment."""

    key: str
    old: Any
    new: Any
    safe: bool

    def __str__(self) -> str:
        return f"{self.key} was {_show(self.old)} and is now {_show(self.new)}"


def changes_since(saved_yaml: str, recipe: Recipe) -> Iterator[Change]:
    old, new = _by_slot(saved_yaml), _by_slot(to_yaml(recipe))
    for path in dict.fromkeys([*old, *new]):
        before, after, slot = old.get(path), new.get(path), slot_at(path)
        if before == after or path in ("output_dir", "import_paths"):
            continue
        is_free = slot.free_on_resume if slot else path == "device"
        for name in slot.fixed_on_resume if slot else ():
            if (was := (before or {}).get(name)) != (now := (after or {}).get(name)):
                yield Change(f"{path}.{name}", was, now, safe=False)
        if not (isinstance(before, dict) and isinstance(after, dict) and before["_target_"] == after["_target_"]):
            yield Change(path, before, after, is_free)
            continue
        spec = recipe.specs[path]
        free_options = getattr(spec.target, "free_on_resume", ())
        defaults = {name: list(item) if isinstance(item, tuple) else item for name, item in spec.defaults.items()}
        for name in dict.fromkeys([*before, *after]):
            was, now = before.get(name, defaults.get(name)), after.get(name, defaults.get(name))
            if was != now:
                yield Change(f"{path}.{name}", was, now, is_free or name in free_options)


def _by_slot(text: str) -> dict[str, Any]:
    document = yaml.safe_load(text)
    for group in GROUPS:
        document |= {f"{group}.{name}": node for name, node in document.pop(group, {}).items()}
    return document


def _show(value: Any) -> str:
    if isinstance(value, dict) and "_target_" in value:
        return str(value["_target_"])
    return "not set" if value is None else str(value)
