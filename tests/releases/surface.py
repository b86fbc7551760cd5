"""Describes what programs and recipes can rely on. Run as a script, it prints the description that a release stores."""

import argparse
import importlib
import inspect
import json
import pkgutil
from pathlib import Path

import recipe_components
from recipe_engine.cli import COMMANDS, train
from recipe_engine.cli.arguments import Parser
from recipe_engine.config.signatures import REQUIRED, signature_of
from recipe_engine.config.slots import ALWAYS_INJECTED, GROUPS, SCALARS, known_slots


def describe_surface():
    slots = known_slots() | {f"{name}.<name>": group.other for name, group in GROUPS.items()}
    return {
        "exports": {name: describe_export(value) for name, value in exports()},
        "commands": {name: describe_command(command) for name, command in (COMMANDS | {"train": train}).items()},
        "settings": {name: repr(default) for name, (_, default) in SCALARS.items()},
        "slots": {
            name: {
                "target": slot.target,
                "presence": slot.presence,
                "when_off": slot.when_off,
                "injected": sorted({*ALWAYS_INJECTED, *slot.injected}),
            }
            for name, slot in slots.items()
        },
    }


def exports():
    packages = (f"recipe_components.{found.name}" for found in pkgutil.iter_modules(recipe_components.__path__))
    for package in map(importlib.import_module, ("recipe_engine", *packages)):
        for name in getattr(package, "__all__", ()):
            yield f"{package.__name__}.{name}", getattr(package, name)


def describe_export(value):
    if not callable(value):
        return {}
    if inspect.isclass(value) and hasattr(value, "__members__"):
        return {"members": {name: member.value for name, member in value.__members__.items()}}
    options = signature_of(value).options
    defaults = {name: "required" if own.default is REQUIRED else repr(own.default) for name, own in options.items()}
    # A string is compared by its start, so that an argument may be added at the end and nowhere else.
    return {"options": defaults, "order": " ".join(options) + " " * bool(options)}


def describe_command(command):
    parser = Parser("", "")
    command.add_arguments(parser)
    return {
        flag: {"default": repr(action.default), "choices": sorted(action.choices or ()), "values": repr(action.nargs)}
        for action in parser._actions
        if action.default is not argparse.SUPPRESS
        for flag in action.option_strings or [action.dest]
    }


def logged_keys(folder):
    """Return the keys of a run's summary and of each of its logs."""
    logs = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*.jsonl")}
    keys = {
        name: sorted({key for line in path.read_text(encoding="utf-8").splitlines() for key in json.loads(line)})
        for name, path in sorted(logs.items())
        if not name.startswith("wandb/")
    }
    return keys | {"summary.json": sorted(json.loads(Path(folder, "summary.json").read_bytes()))}


def losses_from(released, current, place=""):
    """Yield a line for each thing that the release has and that is now missing or different."""
    if isinstance(released, dict) and isinstance(current, dict):
        for key, value in released.items():
            if key in current:
                yield from losses_from(value, current[key], f"{place}/{key}")
            else:
                yield f"{place}/{key} is gone"
        if place.endswith("/options"):
            added = (key for key in current if key not in released and current[key] == "required")
            yield from (f"{place}/{key} is new and has no default" for key in added)
    elif isinstance(released, list) and isinstance(current, list):
        yield from (f"{place}/{item} is gone" for item in released if item not in current)
    elif released == "required":  # Every call that was written for the release still gives it.
        return
    elif not (current.startswith(released) if place.endswith("/order") else current == released):
        yield f"{place} was {released} and is {current}"


if __name__ == "__main__":
    print(json.dumps(describe_surface(), indent=1))
