"""A row's fields: found whatever their letter case, renamed or formatted on request, and read as text."""

import datetime
import decimal
import json
import math
import re
from collections.abc import Iterator, Mapping
from string import Formatter
from typing import Any

from recipe_components.data.examples import MAX_NESTING, BadRow, too_deep
from recipe_engine.errors import suggest


class WrittenNumber(float):
    """A number that remembers its spelling, so that an answer of 1.10 is not read as 1.1."""

    text: str


def folded(name: Any) -> str:
    return str(name).strip().lower()


def by_folded_name(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    fields = {folded(name): value for name, value in mapping.items()}
    if len(fields) < len(mapping):
        raise BadRow(f"two fields differ only in letter case or spaces, among {', '.join(mapping)}. Rename one.")
    return fields


def is_absent(value: Any) -> bool:
    """Tables write an absent value as null, as an empty cell or, from pandas, as NaN."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if is_absent(value):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | decimal.Decimal | datetime.date):
        return value.text if isinstance(value, WrittenNumber) else str(value)
    kind = "an object" if isinstance(value, dict) else f"a {type(value).__name__}"
    raise BadRow(f"{what} must be text, not {kind}. Write it as a string, or pick a part of it with `columns`.")


def check_nesting(row: Any) -> None:
    level = [row] if isinstance(row, dict | list) else []
    for _ in range(MAX_NESTING):
        items = (item for value in level for item in (value.values() if isinstance(value, dict) else value))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return
    raise too_deep()


def look_up(fields: Mapping[str, Any], path: str) -> Any:
    """A field by name, or a part of one by a dotted path such as `answers.text.0`, or `endings[label]`."""
    if folded(path) in fields:
        return fields[folded(path)]
    path = re.sub(r"\[(\w+)\]", lambda found: "." + as_text(look_up(fields, found[1]), found[1]), path)
    value: Any = fields
    for step in folded(path).split("."):
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        known = by_folded_name(value) if isinstance(value, Mapping) else {}
        if step not in known:
            hint = suggest(step, known, f"Its fields are {', '.join(fields)}.")
            raise BadRow(f"the row has no {path}.{hint}")
        value = known[step]
    return value


def placeholders(template: str) -> Iterator[str]:
    for _, name, layout, conversion in Formatter().parse(template):
        if name == "" or layout or conversion:
            raise ValueError("each pair of braces must hold a field's name and nothing else")
        if name is not None:
            yield name


def fill(template: str, fields: Mapping[str, Any]) -> str:
    """Fill in a template. `str.format` is not used, because it would reach into Python's attributes."""
    parts = Formatter().parse(template)
    return "".join(text + (as_text(look_up(fields, name), name) if name else "") for text, name, _, _ in parts)
