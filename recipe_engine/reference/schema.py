"""A JSON Schema of recipes, for editors. It knows one file at a time, so `recipe-run check` has the last word."""

import json
import re
from collections.abc import Sequence
from typing import Any

from recipe_engine.config.signatures import REQUIRED
from recipe_engine.config.slots import GROUPS, SLOTS, known_slots
from recipe_engine.reference.catalogue import ANY_NAME, Component, Described, components, settings
from recipe_engine.reference.kinds import Schema, in_words, kinds_of, plain_default

_UNRESOLVED = r"\$\{|^(\?\?\?|none|None|NONE)$"
_SWITCH = r"^([Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF)$"
# Editors differ on whether `2e-4`, `400_000` and `yes` are text. The engine reads them by the option's type.
_SHARED: dict[str, Schema] = {
    "later": {
        "type": ["null", "string", "object"],
        "pattern": _UNRESOLVED,
        "required": ["_target_"],
        "allOf": [{"$ref": "#/definitions/node"}],
    },
    "numeral": {"type": "string", "pattern": r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?$"},
    "switch": {"type": "string", "pattern": _SWITCH},
    "slot": {
        "type": ["object", "boolean", "null", "string"],
        "pattern": f"{_UNRESOLVED}|{_SWITCH}",
        "allOf": [{"$ref": "#/definitions/node"}],
    },
}
_RESERVED = {"_target_": True, "_partial_": True}
_LINE_WIDTH = 120


def schema_text() -> str:
    return _dumped(_schema(components()))


def _schema(known: Sequence[Component]) -> Schema:
    slots = {key: _slot(key, known) for key in known_slots()}
    groups = {key: _group(key, slots, known) for key in GROUPS}
    # Which of these a node with no `_target_` is depends on the recipes that the file inherits from.
    several = {key: own for key in SLOTS if len(own := _fitting(key, known)) > 1}
    by_target = [
        {"if": {"required": ["_target_"], "properties": {"_target_": {"const": name}}}, "then": _ref(own.name)}
        for name, own in {own.target_name: own for own in known}.items()
    ]
    options = [*settings(), *(option for own in known if own.is_ours for option in own.options)]
    types = {name: _value(kinds) for own in options if (name := _shared_name(kinds := kinds_of(own.annotation)))}
    base = {"description": "A recipe to inherit from, or a list of them.", "type": ["string", "array"]}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A recipe of recipe-run",
        "type": "object",
        "properties": {"_base_": base}
        | {setting.name: _option(setting) for setting in settings()}
        | {key: slots[key] for key in SLOTS}
        | groups,
        "patternProperties": {"^validation_dataset_": {"$ref": "#/properties/validation_dataset"}},
        "additionalProperties": False,
        "if": {"required": ["_base_"]},
        "then": _for_keys({key: _inherited(own) for key, own in several.items()}),
        "else": _for_keys({key: _ref(own[0].name) for key, own in several.items()}),
        "definitions": _SHARED
        | dict(sorted(types.items()))
        | {"node": {"allOf": by_target}}
        | {own.name: _component(own) for own in known},
    }


def _fitting(key: str, known: Sequence[Component]) -> list[Component]:
    return [own for own in known if own.key == ("dataset" if key == "validation_dataset" else key)]


def _slot(key: str, known: Sequence[Component]) -> Schema:
    fitting, slot = _fitting(key, known), known_slots().get(key)
    target = {"description": "A dotted path, or file.py:Name.", "examples": [own.target_name for own in fitting]}
    schema = {"allOf": [_ref("slot")], "properties": {"_target_": target}}
    if slot is None:
        return schema
    schema = {"description": f"{slot.purpose[0].upper()}{slot.purpose[1:]}."} | schema
    return schema | (_without_target(_ref(fitting[0].name)) if len(fitting) == 1 else {})


def _group(key: str, slots: dict[str, Schema], known: Sequence[Component]) -> Schema:
    member = _slot(f"{key}.{ANY_NAME}", known)
    if inner_slots := GROUPS[key].inner_slots:  # A further model has the options of `model`, and these beside them.
        usual = _component(default := _fitting("model", known)[0])
        usual["properties"] = {name: _ref(f"{default.name}/properties/{name}") for name in usual["properties"]}
        usual["properties"] |= {name: {"$ref": f"#/properties/{name}"} for name in inner_slots}
        member = {"type": ["object", "null"]} | _without_target(usual)
    return {
        "description": f"Components under names of your choice, each of which {GROUPS[key].other.purpose}.",
        "type": ["object", "null"],
        "properties": {name: slots[f"{key}.{name}"] for name in GROUPS[key].known},
        "additionalProperties": member,
    }


def _inherited(fitting: Sequence[Component]) -> Schema:
    """Where even the default is another library's, so may the base's be, and then any option is possible."""
    return {"anyOf": [*(_ref(own.name) for own in fitting), *[True] * (not fitting[0].is_ours)]}


def _for_keys(schemas: dict[str, Schema]) -> Schema:
    properties = {key: _without_target(schema) for key, schema in schemas.items()}
    return {"properties": properties, "patternProperties": {"^validation_dataset_": properties["validation_dataset"]}}


def _without_target(schema: Schema) -> Schema:
    return {"if": {"not": {"required": ["_target_"]}}, "then": schema}


def _component(component: Component) -> Schema:
    """Describe a component. Another library's gets only its options' names, as its types change between versions."""
    options = {own.name: _option(own) if component.is_ours else True for own in component.options}
    # A null removes what a base has set for another target.
    others = options.pop(ANY_NAME, {"type": "null", "errorMessage": f"This is not an option of {component.name}."})
    described = {"description": component.paragraphs[0]} if component.is_ours else {}
    return described | {"properties": _RESERVED | options, "additionalProperties": others}


def _option(option: Described) -> Schema:
    has_default = option.default is not None and option.default is not REQUIRED
    default = {"default": plain_default(option.default)} if has_default else {}
    kinds = kinds_of(option.annotation)
    value = {"allOf": [_ref(name)]} if (name := _shared_name(kinds)) else _value(kinds)
    return {"description": option.description} | default | value


def _shared_name(kinds: list[Schema]) -> str | None:
    """Most options have one of a few types, which are then spelt out once."""
    if len(kinds) != 1 or "enum" in kinds[0]:
        return None
    words = in_words(kinds)
    for sign, word in ((">=", "from"), (">", "above"), ("<=", "to"), ("<", "below"), ("-", "minus ")):
        words = words.replace(sign, word)
    return re.sub(r"[^\w.]+", "_", words).strip("_")


def _value(kinds: list[Schema]) -> Schema:
    """Any value may also be null, an interpolation or a nested component."""
    if not kinds:
        return {"allOf": [_ref("node")]}
    as_text = {"integer": "numeral", "number": "numeral", "boolean": "switch"}
    spellings = dict.fromkeys(as_text[kind["type"]] for kind in kinds if kind.get("type") in as_text)
    return {"anyOf": [*map(_kind, kinds), *map(_ref, (*spellings, "later"))]}


def _kind(kind: Schema) -> Schema:
    if "properties" in kind:
        properties = {name: _value(own) for name, own in kind["properties"].items()}
        return {"type": "object", "properties": properties, "additionalProperties": False}
    if "values" in kind:
        return {"type": "object", "additionalProperties": _value(kind["values"])}
    if "each" in kind:
        return {"type": "array", "items": list(map(_value, kind["each"])), "additionalItems": False}
    if "items" in kind:
        return {"type": "array", "items": _value(kind["items"])}
    return {"type": ["string", "number"]} if kind.get("type") == "string" else kind


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _dumped(value: Any, indent: str = "") -> str:
    """A line for each option or key, so that a change to one shows as that line."""
    flat, inner = json.dumps(value, ensure_ascii=False), f"{indent} "
    keys = value.keys() if isinstance(value, dict) else set()
    is_option = bool(keys & {"anyOf", "then", "description"}) and "additionalProperties" not in keys
    if not isinstance(value, dict | list) or is_option or len(flat) <= _LINE_WIDTH:
        return flat
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _dumped(item, inner) for item in value) + f"\n{indent}]"
    lines = (f"{inner}{json.dumps(key)}: {_dumped(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
