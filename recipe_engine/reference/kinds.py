"""What an annotation allows, in YAML's terms: as a JSON Schema, and in words.

pydantic's own schemas would differ between its versions, and cannot describe a class or a function.
"""

import dataclasses
import enum
import json
import types
import typing
from collections import abc
from collections.abc import Iterator
from pathlib import PurePath
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import ByteSize

from recipe_engine.config.signatures import REQUIRED

Schema = dict[str, Any]

_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_SIGNS = {"exclusiveMinimum": ">", "minimum": ">=", "exclusiveMaximum": "<", "maximum": "<="}
# In this order, because a bool is an int and so is a size.
_SCALARS: list[tuple[type, Schema]] = [
    (bool, {"type": "boolean"}),
    (ByteSize, {"type": "string", "title": "size"}),
    (int, {"type": "integer"}),
    (float, {"type": "number"}),
    (str, {"type": "string"}),
    (PurePath, {"type": "string", "title": "path"}),
]


def kinds_of(annotation: Any) -> list[Schema]:
    """Return a schema for each member of a union but None. Items are such lists too, and an empty one allows all."""
    kinds = list(_members(annotation, {}))
    return [] if {} in kinds else kinds


def _members(annotation: Any, bounds: Schema) -> Iterator[Schema]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        notes = [own for note in arguments[1:] for own in getattr(note, "metadata", [note])]
        found = {key: getattr(note, name) for note in notes for name, key in _BOUNDS.items() if hasattr(note, name)}
        yield from _members(arguments[0], bounds | found)
    elif origin in (typing.Union, types.UnionType):
        yield from (kind for member in arguments for kind in _members(member, bounds))
    elif origin is Literal:
        yield {"enum": list(arguments)}
    elif annotation is not types.NoneType:
        kind = origin or annotation
        yield _of_class(kind, arguments, bounds) if isinstance(kind, type) else {}


def _of_class(kind: Any, arguments: tuple[Any, ...], bounds: Schema) -> Schema:
    if issubclass(kind, enum.Enum):
        return {"enum": [member.value for member in kind]}
    if scalar := next((schema for parent, schema in _SCALARS if issubclass(kind, parent)), None):
        return scalar | bounds
    if dataclasses.is_dataclass(kind) or getattr(kind, "model_fields", None):
        hints = typing.get_type_hints(kind, include_extras=True)
        fields = getattr(kind, "model_fields", None) or [field.name for field in dataclasses.fields(kind)]
        return {"type": "object", "properties": {name: kinds_of(hints.get(name, Any)) for name in fields}}
    if issubclass(kind, abc.Mapping):
        return {"type": "object", "values": kinds_of(arguments[-1]) if arguments else []}
    if kind is tuple and arguments and ... not in arguments:
        return {"type": "array", "each": [kinds_of(member) for member in arguments]}
    if kind in (list, tuple, set, frozenset, abc.Sequence, abc.Iterable, abc.Collection):
        return {"type": "array", "items": kinds_of(arguments[0]) if arguments else []}
    if kind is Any or kind is object:
        return {}
    return {"type": "string", "title": "target"} if kind is abc.Callable else {"type": "object", "title": kind.__name__}


def in_words(kinds: list[Schema]) -> str:
    return " or ".join(dict.fromkeys(map(_one_in_words, kinds))) or "anything"


def _one_in_words(kind: Schema) -> str:
    if "enum" in kind:
        return " or ".join(f"`{choice}`" for choice in kind["enum"])
    if "properties" in kind:
        return "{" + ", ".join(f"{name}: {in_words(own)}" for name, own in kind["properties"].items()) + "}"
    if "each" in kind:
        return f"[{', '.join(map(in_words, kind['each']))}]"
    for key, noun in (("items", "list"), ("values", "mapping")):
        if key in kind:
            members = f"({in_words(kind[key])})" if len(kind[key]) > 1 else in_words(kind[key])
            return f"{noun} of {members}" if kind[key] else noun
    noun = kind.get("title") or kind["type"].replace("string", "text")
    return f"{noun} {' and '.join(f'{sign} {kind[key]}' for key, sign in _SIGNS.items() if key in kind)}".strip()


def plain_default(default: Any) -> Any:
    """Return a default as a recipe would write it."""
    if isinstance(default, list | tuple):
        return [plain_default(item) for item in default]
    if isinstance(default, abc.Mapping):
        return {str(name): plain_default(item) for name, item in default.items()}
    if default is None or isinstance(default, bool | int | float | str):
        return default
    if isinstance(default, enum.Enum):
        return plain_default(default.value)
    return f"{default.__module__}.{default.__qualname__}" if hasattr(default, "__qualname__") else str(default)


def default_in_words(default: Any) -> str:
    """Empty for None, where the description says what leaving the option out means."""
    if default is REQUIRED or default is None:
        return "required" * (default is REQUIRED)
    value = plain_default(default)
    return f"`{value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)}`"
