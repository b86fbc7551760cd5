"""The components that a recipe can name, each with its slot and its options."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from recipe_engine.bindings import COMPONENTS
from recipe_engine.config.signatures import signature_of
from recipe_engine.config.slots import ALWAYS_INJECTED, GROUPS, SCALARS, SLOTS, known_slots, slot_at
from recipe_engine.config.targets import Importer
from recipe_engine.errors import RecipeError, suggest
from recipe_engine.reference.docstrings import descriptions_of, paragraphs_of

ANY_NAME = "<name>"

_GROUPS_BY_METHODS = ("transforms", "loggers", "evaluators", "callbacks")
_SETTINGS = {
    "seed": "Fixes the order of the data and every random draw.",
    "output_dir": "The run's folder, where a rerun resumes. By default, a new outputs/<recipe>/<time>/.",
    "device": "`auto`, `cpu`, `mps`, `cuda` or `cuda:N`.",
    "precision": "Of the arithmetic. `auto` is bf16 on a GPU that has it, fp16 on an older CUDA device, else fp32.",
    "import_paths": "Further folders that targets are imported from.",
    "accept_corrected_data": "Resume a run whose rows an earlier version read wrongly, with the corrected examples.",
    "accept_changed_base": "Go on with the base model as it is now, though the run began with another. Not saved.",
}


class Described(NamedTuple):
    name: str
    annotation: Any
    default: Any
    description: str


@dataclass(frozen=True)
class Component:
    """`key` is the slot that it fills, as in `swap` or `callbacks.<name>`, or None if that cannot be told."""

    target_name: str
    target: Callable[..., Any]
    key: str | None

    @property
    def name(self) -> str:
        return self.target_name.replace(":", ".").rpartition(".")[2]

    @property
    def is_ours(self) -> bool:
        return self.target_name.startswith((f"{COMPONENTS}.", "recipe_engine."))

    @property
    def is_default(self) -> bool:
        return self.key in known_slots() and known_slots()[self.key].target == self.target_name

    @property
    def paragraphs(self) -> list[str]:
        return paragraphs_of(self.target)

    @property
    def options(self) -> list[Described]:
        """Its options, without the injected arguments. `ANY_NAME` stands for those of a `**kwargs`."""
        key = "validation_dataset" if self.key == "dataset" else self.key  # It is injected with more.
        slots = [slot_at(key)] if key else known_slots().values()
        injected = {*ALWAYS_INJECTED, *(name for slot in slots if slot for name in slot.injected)}
        signature, texts = signature_of(self.target), descriptions_of(self.target)
        options = [
            Described(name, option.annotation, option.default, texts.get(name, ""))
            for name, option in signature.options.items()
            if name not in injected
        ]
        if signature.others is not None:
            options.append(Described(ANY_NAME, signature.others, None, texts.get(_name_of_others(self.target), "")))
        return options


def settings() -> list[Described]:
    return [Described(name, *SCALARS[name], _SETTINGS[name]) for name in SCALARS]


def components() -> list[Component]:
    """The default of each slot, followed by the other exported ones that fit it."""
    importer, exports = Importer([]), dict(_exports())
    found = [
        Component(slot.target, importer.resolve(slot.target), key) for key, slot in known_slots().items() if slot.target
    ]
    defaults = {component.target_name for component in found}
    found += [Component(name, own, _key_for(name, own)) for name, own in exports.items() if name not in defaults]
    order = [*SLOTS, *(f"{key}.{name}" for key, group in GROUPS.items() for name in (*group.known, ANY_NAME))]
    return [component for key in order for component in found if component.key == key]


def find_component(name: str) -> Component:
    """Find a component by its slot's key, by its own name, or as a `_target_` would name it."""
    known = components()
    by_key = {own.key: own for own in known if own.key and own.is_default}
    names = {key.rpartition(".")[2]: own for key, own in by_key.items()} | by_key
    names |= {label: own for own in reversed(known) for label in (own.name, own.target_name)}
    if found := names.get("validation_dataset" if name.startswith("validation_dataset_") else name):
        return found
    is_key = name.partition(".")[0] in (*SLOTS, *GROUPS) and ":" not in name
    hint = suggest(name, [*names, *SCALARS, *GROUPS], "`recipe-run list` shows the names.")
    if "." not in name:
        raise RecipeError(f"{name} is neither a key of a recipe nor a bundled component.{hint}")
    try:
        target = Importer([Path.cwd()]).resolve(name)
    except RecipeError as error:
        raise RecipeError(f"{name} is not a component.{hint}" if is_key else f"{name}: {error}") from error
    return Component(name, target, _key_for(name, target))


def _exports() -> Iterator[tuple[str, Any]]:
    for package in sorted(info.name for info in pkgutil.iter_modules(importlib.import_module(COMPONENTS).__path__)):
        module = importlib.import_module(f"{COMPONENTS}.{package}")
        for name in sorted(getattr(module, "__all__", ())):
            yield f"{module.__name__}.{name}", getattr(module, name)


def _key_for(name: str, target: Any) -> str | None:
    """The slot whose methods it has. The groups come last, because a component of any slot may be a callback too."""
    if inspect.isclass(target) and issubclass(target, tuple):  # A record, though it has the methods of a data set.
        return None
    for key, slot in SLOTS.items():
        if slot.when_off and slot.when_off["_target_"] == name:
            return key
    of_groups = {f"{key}.{ANY_NAME}": GROUPS[key].other.methods for key in _GROUPS_BY_METHODS}
    of_slots = {key: slot.methods for key, slot in SLOTS.items() if slot.methods not in ((), *of_groups.values())}
    for key, methods in (of_slots | {"model": ("load",)} | of_groups).items():
        if all(hasattr(target, method) for method in methods):
            return key
    # These are functions, which have no methods to be told by.
    return next((key for key in ("tokenizer", "processor") if name.endswith(key.title())), None)


def _name_of_others(target: Callable[..., Any]) -> str:
    try:
        parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):  # Compiled code may not say.
        return ""
    return next((parameter.name for parameter in parameters if parameter.kind is parameter.VAR_KEYWORD), "")
