"""A recipe as it was typed: every value keeps its text and its place until a signature says what it means."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, MutableSequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

from recipe_engine.config.limits import MOST_PROBLEMS, Size
from recipe_engine.errors import RecipeError

NULLS = {"", "~", "null", "Null", "NULL"}
NONES = {"none", "None", "NONE"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_DECIMAL = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)

Key = tuple[str, ...]


def parse_plain(text: str) -> Any:
    """Read unquoted text where no type is expected. Unlike YAML 1.1, this knows no octal and no base 60."""
    if text in NULLS or text in NONES:
        return None
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if len(text) > 400:  # Longer than any float, and slow to convert.
        return text
    if _INTEGER.fullmatch(text):
        return int(Decimal(text))
    if _DECIMAL.fullmatch(text):
        return float(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return text


@dataclass
class Node:
    """A scalar's text, a list or a mapping, with where it was written.

    Attributes:
        layer: Grows from the first base recipe to the overrides, and so tells which of two values came later.
        broken: A problem with this value has been reported, so later stages pass over it.
        held: An object of the program's, or rows of data. The text then only names it.
    """

    value: str | list[Node] | dict[str, Node]
    origin: str
    quoted: bool = False
    layer: int = 0
    broken: bool = False
    held: Any = field(default=None, compare=False, repr=False)

    @property
    def plain(self) -> Any:
        """A scalar's meaning when no type is expected."""
        return parse_plain(self.value) if isinstance(self.value, str) and not self.quoted else self.value

    @property
    def is_null(self) -> bool:
        return self.plain is None and not self.broken

    @property
    def names_target(self) -> bool:
        return self.held is not None or "_target_" in self.children

    @property
    def children(self) -> dict[str, Node]:
        if isinstance(self.value, list):
            return {str(index): item for index, item in enumerate(self.value)}
        return self.value if isinstance(self.value, dict) else {}

    def find(self, key: Key) -> Node | None:
        if not key:
            return self
        child = self.children.get(key[0])
        return child.find(key[1:]) if child else None

    def walk(self, key: Key = ()) -> Iterator[tuple[Key, Node]]:
        yield key, self
        for name, child in self.children.items():
            yield from child.walk((*key, name))

    def texts(self) -> Any:
        """Plain containers that hold each scalar's text."""
        if isinstance(self.value, dict):
            return {name: child.texts() for name, child in self.value.items()}
        return [item.texts() for item in self.value] if isinstance(self.value, list) else self.value

    def with_value(self, value: str | list[Node] | dict[str, Node]) -> Node:
        return replace(self, value=value, held=None)


def from_python(value: Any, origin: str, size: Size | None = None, depth: int = 0) -> Node:
    """Make a tree of plain values. `size` and `depth` are those of a recipe that it is to be a part of."""
    size = size or Size()
    size.add(value if isinstance(value, str) else "", depth, origin)
    if isinstance(value, Mapping):
        return Node({str(name): from_python(item, origin, size, depth + 1) for name, item in value.items()}, origin)
    if isinstance(value, MutableSequence | tuple):
        return Node([from_python(item, origin, size, depth + 1) for item in value], origin)
    if value is None:
        return Node("null", origin)
    if isinstance(value, bool | int | float):
        return Node(re.sub("inf|nan", r".\g<0>", str(value).lower()), origin)
    return Node(str(value), origin, quoted=True)


@dataclass
class Findings:
    """What is wrong with a recipe, gathered so that it can all be reported at once."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    missing_inputs: list[str] = field(default_factory=list)

    def refuse(self, node: Node, message: str) -> None:
        self.errors.append(f"{node.origin}: {message}")
        self._stop_at_limit(node)

    def warn(self, node: Node, message: str) -> None:
        self.warnings.append(f"{node.origin}: {message}")
        self._stop_at_limit(node)

    def _stop_at_limit(self, node: Node) -> None:
        if len(self.errors) + len(self.warnings) >= MOST_PROBLEMS:
            stop = f"{node.origin}: the check stops here, at its limit of {MOST_PROBLEMS} problems. Mend those first."
            raise RecipeError(*self.errors, *self.warnings, stop)
