"""Classes, functions and instances that a program puts into a recipe, and the names that they are saved under."""

import copy
import datetime
import enum
import inspect
import numbers
import os
import re
import sys
from collections.abc import Mapping, MutableSequence
from functools import partial
from typing import Any

from recipe_engine.config.limits import Size
from recipe_engine.config.tree import Node, from_python
from recipe_engine.errors import OptionError

ROWS = "rows"
_LABEL = re.compile(r"<python (.*)>")
_WRITTEN_AS_TEXT = (str, os.PathLike, enum.Enum, numbers.Number, datetime.date)
_SAMPLED_WEIGHTS = 1024


def from_program(value: Any, origin: str, name: str = "", size: Size | None = None, depth: int = 0) -> Node:
    """Make a tree of what a program gives under the key `name`. Objects, and rows of data, are held as they are."""
    size = size or Size()
    if _is_scalar(value):
        return from_python(value, origin, size, depth)
    size.add("", depth, origin)
    if name != ROWS and isinstance(value, Mapping):
        items = {str(key): from_program(item, origin, str(key), size, depth + 1) for key, item in value.items()}
        return Node(items, origin)
    if name != ROWS and isinstance(value, MutableSequence | tuple):
        return Node([from_program(item, origin, "", size, depth + 1) for item in value], origin)
    return Node(importable_name(value) or f"<python {describe(value)}>", origin, quoted=True, held=value)


def _is_scalar(value: Any) -> bool:
    if value is None or isinstance(value, _WRITTEN_AS_TEXT):
        return True
    # By name and by attribute, because checking a recipe need not import torch or NumPy.
    kind = f"{type(value).__module__}.{type(value).__name__}"
    return kind in ("torch.dtype", "torch.device", "numpy.bool", "numpy.bool_") or getattr(value, "ndim", None) == 0


def is_factory(value: Any) -> bool:
    return inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, partial)


def is_module(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def importable_name(value: Any) -> str | None:
    """Return the dotted path by which another process would find this very class or function."""
    module, name = sys.modules.get(getattr(value, "__module__", None) or ""), getattr(value, "__qualname__", None)
    if not (name and module and module.__spec__ and module.__name__ == module.__spec__.name != "__main__"):
        return None
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    return f"{module.__name__}.{name}" if found == value else None


def describe(value: Any) -> str:
    """Name an object in the same words each time that its program is run."""
    if isinstance(value, partial):
        return f"partial of {describe(value.func)}"
    if hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', None)}.{value.__qualname__}"
    return f"instance of {describe(type(value))}"


def is_label(text: object) -> bool:
    """Tell whether a saved recipe has this text in place of an object that cannot be imported."""
    return isinstance(text, str) and bool(_LABEL.fullmatch(text))


def without_label(text: str) -> str:
    """Release 0.1.0 saved a class of the main program under its bare name, and such a run must still resume."""
    return found[1] if (found := _LABEL.fullmatch(text)) and found[1].startswith("__main__.") else text


class Ready:
    """The target of a component that the program has already made. It takes no options."""

    def __init__(self, instance: Any, is_copied: bool) -> None:
        self.instance, self.is_copied = instance, is_copied

    def __call__(self) -> Any:
        return copy.deepcopy(self.instance) if self.is_copied else self.instance


class Absent:
    """The target of a saved recipe's label, outside the program that had the object. It takes any options."""

    def __init__(self, label: str) -> None:
        self.complaint = (
            f"was given as an object by the Python program that began this run ({label[len('<python ') : -1]}), "
            "and cannot be imported. Use the run from that program, or name a _target_ that is in a file."
        )

    def __call__(self, **options: Any) -> Any:
        raise OptionError("", self.complaint)


def weights_digest(model: Any) -> str:
    """Hash an even sample of each weight, which tells one model from another without reading gigabytes."""
    import xxhash

    digest = xxhash.xxh3_64()
    for weight in (own.detach().flatten() for own in model.parameters() if not own.is_meta):
        digest.update(repr(weight[:: max(len(weight) // _SAMPLED_WEIGHTS, 1)].tolist()).encode())
    return digest.hexdigest()
