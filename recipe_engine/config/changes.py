"""How a recipe differs from the one that a run was started with."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from recipe_engine.config.moves import followed, has_moved, is_lost
from recipe_engine.config.objects import without_label
from recipe_engine.config.saved import map_texts, masked, read_saved
from recipe_engine.config.slots import GROUPS, SLOTS, known_slots, slot_at
from recipe_engine.config.spec import Recipe
from recipe_engine.config.writer import to_yaml
from recipe_engine.errors import RecipeError

START_ANEW = "To start a new run, give another --output_dir."
ORDER_SLOTS = ("seed", "dataset", "dataloader", "step_scheduler")
_FIXED_TRANSFORMS = [name for name, slot in SLOTS.items() if slot.is_transform and not slot.free_on_resume]
WEIGHT_SLOTS = ("model", "transforms", *_FIXED_TRANSFORMS)
RATE_SLOTS = ("optimizer", "param_groups", "lr_scheduler")
_REASONS = {
    **dict.fromkeys(ORDER_SLOTS, "It decides which examples each step gets"),
    **dict.fromkeys(WEIGHT_SLOTS, "The saved weights belong to the model as it was"),
    **dict.fromkeys(("optimizer", "param_groups"), "The optimizer's saved state was gathered under the old setting"),
}


@dataclass(frozen=True)
class Change:
    """One difference. It is safe if a run can go on under it without becoming another experiment."""

    key: str
    old: Any
    new: Any
    safe: bool

    @property
    def slot(self) -> str:
        return self.key.partition(".")[0]

    def __str__(self) -> str:
        return f"{self.key} was {_show(self.old)} and is now {_show(self.new)}"


def refuse_unsafe(changes: Iterable[Change], place: object) -> None:
    otherwise = "The steps to come would not continue those that were taken"
    if unsafe := [f"{place}: {item}. {_REASONS.get(item.slot, otherwise)}." for item in changes if not item.safe]:
        remedy = "To build on this run's weights, give another --output_dir and name it in --checkpoint.restore_from."
        raise RecipeError(*unsafe, f"Undo the change to resume. {remedy}")


def changes_since(saved: Path, recipe: Recipe) -> Iterator[Change]:
    """Compare with a saved recipe. A secret that was renewed, or a path that has moved with the run, is no change."""
    document, folder = read_saved(saved), str(recipe.output_dir)
    document = map_texts(document, partial(followed, old_folder=document.get("output_dir"), folder=folder))
    both = (map_texts(own, without_label) for own in (document, yaml.safe_load(to_yaml(recipe))))
    old, new = (_by_slot(masked(own, recipe.secrets), saved) for own in both)
    for path in dict.fromkeys([*old, *new]):
        before, after, slot = old.get(path), new.get(path), slot_at(path)
        if before == after or path in ("output_dir", "import_paths", "accept_corrected_data"):
            continue
        is_free = slot.free_on_resume if slot else path == "device"
        for name in slot.fixed_on_resume if slot else ():
            if (was := (before or {}).get(name)) != (now := (after or {}).get(name)):
                yield Change(f"{path}.{name}", was, now, safe=False)
        if not (isinstance(before, dict) and isinstance(after, dict) and before["_target_"] == after["_target_"]):
            yield Change(path, before, after, is_free)
            continue
        spec = recipe.all_specs[path]
        free = [f"{own.path}.{name}." for own in spec.family for name in own.info.free_on_resume]
        defaults = {name: list(item) if isinstance(item, tuple) else item for name, item in spec.defaults.items()}
        for name in dict.fromkeys([*before, *after]):
            was, now = before.get(name, defaults.get(name)), after.get(name, defaults.get(name))
            for key, old_value, new_value in _differences(f"{path}.{name}", was, now):
                is_free_option = slot is not None and key.rpartition(".")[2] in slot.free_options
                is_safe = is_free or is_free_option or f"{key}.".startswith(tuple(free))
                yield Change(key, old_value, new_value, is_safe or has_moved(old_value, new_value))


def recall_lost_paths(changes: Iterable[Change], recipe: Recipe) -> list[Change]:
    """Give back their places to relative paths that are gone, or a folder's name would be taken for a hub model's.

    Returns the other changes.
    """
    others = []
    for change in changes:
        path, _, option = change.key.rpartition(".")
        if not change.safe and (spec := recipe.all_specs.get(path)) and is_lost(change.old, change.new):
            spec.options[option] = spec.written[option] = change.old
        else:
            others.append(change)
    return others


def _differences(key: str, was: Any, now: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(was, dict) and isinstance(now, dict):
        for name in dict.fromkeys([*was, *now]):
            yield from _differences(f"{key}.{name}", was.get(name), now.get(name))
    elif was != now:
        yield key, was, now


def _by_slot(document: dict[str, Any], place: Path) -> dict[str, Any]:
    for group in GROUPS:
        members = document.pop(group, None)
        for name, node in members.items() if isinstance(members, dict) else ():
            inner = [slot for slot in GROUPS[group].inner_slots if isinstance(node, dict) and slot in node]
            document |= {f"{group}.{name}": node} | {f"{group}.{name}.{slot}": node.pop(slot) for slot in inner}
    for path, node in document.items():
        is_component = node is None or (isinstance(node, dict) and "_target_" in node)
        if not isinstance(path, str) or (slot_at(path) and not is_component):
            raise RecipeError(f"{place}: {path} is not as a run saves it.")
    # A run from before a slot existed has it as it is by default.
    on_by_default = {path: slot for path, slot in known_slots().items() if slot.presence in ("default", "always")}
    return {path: {"_target_": slot.target} for path, slot in on_by_default.items()} | document


def _show(value: Any) -> str:
    if isinstance(value, dict) and "_target_" in value:
        return str(value["_target_"])
    return "not set" if value is None else str(value)
