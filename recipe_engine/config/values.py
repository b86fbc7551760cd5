"""What a typed value means under the annotation of the option that it is for."""

import collections.abc
import dataclasses
import glob
import math
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from recipe_engine.config.moves import starred
from recipe_engine.config.objects import describe, is_factory, is_label
from recipe_engine.config.rows import IS_ROWS, GivenRows
from recipe_engine.config.tree import NULLS, Findings, Node
from recipe_engine.errors import OptionError, suggest
from recipe_engine.files import can_name_a_file, with_home

_MUST_EXIST, _MAY_EXIST = "a path or a pattern that must exist", "a path if it exists, else a name"
_MAY_BE_NUMBERED = "a URL, or a pattern that may have braces"
_PLAIN_KINDS = {str, Path, bool, int, float, list, tuple, dict, Literal, types.NoneType}
_PLAIN_KINDS |= {_MUST_EXIST, _MAY_EXIST, _MAY_BE_NUMBERED}

# Looked up from the working directory, then beside the recipe, and saved as absolute.
InputPath = Annotated[Path, _MUST_EXIST]
NameOrPath = Annotated[str, _MAY_EXIST]
PatternOrURL = Annotated[str, _MUST_EXIST, _MAY_BE_NUMBERED]


class ValueReader:
    """Turns nodes into Python values.

    Args:
        nested: Checks a `_target_` node inside a value, and returns what stands for it.
    """

    def __init__(
        self, folders: Sequence[Path], findings: Findings, nested: Callable[[Node, str], Any] | None = None
    ) -> None:
        self.folders = folders
        self.findings = findings
        self.nested = nested
        self.nested_count = 0

    def read(self, node: Node, annotation: Any, path: str) -> tuple[Any, Any]:
        """The value as plain data, to save, and as pydantic converts it, to pass to the target."""
        if takes_rows(annotation) and not (node.is_null or node.broken):
            return (rows := self._rows(node, path)), rows
        before = len(self.findings.errors), self.nested_count
        plain = self._interpret(node, annotation, path)
        if before != (len(self.findings.errors), self.nested_count) or any(part.broken for _, part in node.walk()):
            return plain, plain
        try:
            return plain, _adapter(annotation).validate_python(plain)
        except PydanticUserError:  # An annotation that pydantic cannot check must not make a class unusable.
            return plain, plain
        except ValidationError as error:
            self._report(error, node, annotation, path)
            return plain, plain

    def _rows(self, node: Node, path: str) -> GivenRows | None:
        if isinstance(node.held, GivenRows):
            return node.held
        try:
            if not isinstance(node.value, str):
                return GivenRows.of(node.texts(), path)
            rows = GivenRows.kept(with_home(node.value).absolute(), path)
        except OptionError as error:
            self.findings.refuse(node, f"{path} {error.complaint}")
            return None
        if not rows.file.is_file():
            self.findings.missing_inputs.append(f"{node.origin}: {path}: {rows.file} is gone. Give the rows again.")
        return rows

    def _held(self, node: Node, kinds: set[Any], path: str) -> Node:
        """Let an object be a target, so that it is saved and found again as one, unless only its name will do."""
        is_called = collections.abc.Callable in kinds and callable(node.held)
        if is_called or (kinds - _PLAIN_KINDS and self.nested):
            if is_called or is_factory(node.held):
                return node.with_value({"_target_": node, "_partial_": Node("true", node.origin)})
            return node
        if is_label(node.value) and type(node.held).__str__ is not object.__str__:  # Such as a URL or a UUID.
            return node.with_value(str(node.held))
        if is_label(node.value):
            self.findings.refuse(node, f"{path} takes plain values, and not the {describe(node.held)}.")
        return replace(node, held=None, broken=is_label(node.value))

    def _interpret(self, node: Node, annotation: Any, path: str) -> Any:
        choices = list(_choices(annotation))
        kinds = {get_origin(choice) or choice for choice in choices}
        if node.held is not None:
            node = self._held(node, kinds, path)
        if node.broken:
            return None
        # Where an option takes both names of its own and functions, only a function has a dot.
        is_target = isinstance(node.plain, str) and (Literal not in kinds or "." in node.plain)
        if collections.abc.Callable in kinds and str not in kinds and is_target:
            node = node.with_value({"_target_": node, "_partial_": Node("true", node.origin)})
        if self.nested and node.names_target:
            self.nested_count += 1
            return self.nested(node, path)
        if isinstance(node.value, str):
            return self._scalar(node, choices, kinds, path)
        items = {
            name: self._interpret(child, _item_annotation(choices, node, name), f"{path}.{name}")
            for name, child in node.children.items()
        }
        if isinstance(node.value, list):
            return list(items.values())
        # Keys are text in YAML's eyes as we read it, but `{0: negative}` means the number.
        takes_text = any(get_args(choice)[:1] == (str,) for choice in choices)
        return {int(name) if name.isdecimal() and not takes_text else name: item for name, item in items.items()}

    def _scalar(self, node: Node, choices: list[Any], kinds: set[Any], path: str) -> Any:
        text, value = str(node.value), node.plain
        literals = [item for choice in choices if get_origin(choice) is Literal for item in get_args(choice)]
        takes_text = any(isinstance(kind, type) and issubclass(kind, str | PurePath) for kind in kinds)
        if text in literals:
            return text
        if value is None:
            takes_none = text in NULLS or Any in kinds or types.NoneType in kinds
            return None if takes_none else text
        wanted = {bool} if isinstance(value, bool) else {int, float}
        if isinstance(value, str) or (takes_text and not kinds & wanted):
            return self._locate(node, text, path, choices)
        if isinstance(value, bool) and kinds & {int, float} and bool not in kinds:
            self.findings.refuse(node, f"{path} must be a number, not {text}.")
        elif not math.isfinite(value):
            self.findings.refuse(node, f"{path} must be a finite number, not {text}.")
        return value

    def _locate(self, node: Node, text: str, path: str, choices: list[Any]) -> str:
        may_exist = _MUST_EXIST in choices or _MAY_EXIST in choices
        if (may_exist or Path in choices) and not can_name_a_file(text):
            remedy = "Write a path with backslashes in single quotes."
            self.findings.refuse(node, f"{path} has a character that no file's name can have: {text!r}. {remedy}")
            return text
        has_braces = _MAY_BE_NUMBERED in choices
        if not may_exist or (has_braces and "://" in text):
            return text
        typed = with_home(text)
        for folder in self.folders if text else ():
            with suppress(OSError):  # Text that is no path may be too long for one.
                if (folder / typed).exists():
                    return str((folder / typed).resolve())
                pattern = str(glob.escape(str(folder)) / typed)
                sought = starred(pattern) if has_braces else pattern
                if _MUST_EXIST in choices and any(glob.iglob(sought, recursive=True)):  # noqa: PTH207
                    return pattern
        if _MUST_EXIST in choices:
            hint = suggest(typed.name, (file.name for file in typed.parent.glob("*")), "Check the path.")
            self.findings.missing_inputs.append(f"{node.origin}: {path}: {text} does not exist.{hint}")
        return text

    def _report(self, error: ValidationError, node: Node, annotation: Any, path: str) -> None:
        by_place: dict[str, tuple[Node, Any]] = {}
        # A union fails once for each member, and the member that got furthest is the one that was meant.
        for problem in sorted(error.errors(), key=lambda item: item["type"].endswith(("_type", "is_instance_of"))):
            part, place = node, path
            for step in map(str, problem["loc"]):
                if step in part.children:
                    part, place = part.children[step], f"{place}.{step}"
            if not any(known == place or known.startswith(f"{place}.") for known in by_place):
                by_place[place] = part, problem
        for place, (part, problem) in by_place.items():
            self.findings.refuse(part, f"{place} {_complaint(problem, part, annotation)}")


def _complaint(problem: Any, node: Node, annotation: Any) -> str:
    kind = problem["type"]
    if kind in ("missing", "missing_argument"):
        return f"needs {problem['loc'][-1]}." if isinstance(node.value, dict) else "needs more items."
    if kind in ("unexpected_keyword_argument", "extra_forbidden"):
        return "is not an option here."
    expected = problem["msg"].replace("Input should be", "must be").replace("Value error, ", "").replace("a valid", "a")
    expected = expected.split(", unable to")[0].split(", got a")[0].replace("a integer", "an integer")
    expected = expected if expected.startswith("must") else f"is refused: {expected}"
    if not isinstance(node.value, str):
        quote = " If it is meant as text, put it in quotes." if kind in ("string_type", "path_type") else ""
        return f"{expected}, not a {'list' if isinstance(node.value, list) else 'mapping'}.{quote}"
    literals = [
        str(item) for choice in _choices(annotation) if get_origin(choice) is Literal for item in get_args(choice)
    ]
    hint = f" Write it as [{node.value}]." if kind in ("list_type", "tuple_type") else suggest(node.value, literals)
    return f"{expected}, not {node.value or 'empty'}.{hint}"


def _adapter(annotation: Any) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(
            annotation, config=ConfigDict(arbitrary_types_allowed=True, extra="forbid", allow_inf_nan=False)
        )
    except PydanticUserError:  # A model or a dataclass brings its own configuration.
        return TypeAdapter(annotation)


def _choices(annotation: Any) -> Iterator[Any]:
    """The members of a union, and any text that annotates them."""
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _choices(get_args(annotation)[0])
        yield from (note for note in get_args(annotation)[1:] if isinstance(note, str))
    elif origin in (typing.Union, types.UnionType):
        for member in get_args(annotation):
            yield from _choices(member)
    else:
        yield annotation


def takes_rows(annotation: Any) -> bool:
    return IS_ROWS in _choices(annotation)


def _item_annotation(choices: list[Any], container: Node, name: str) -> Any:
    is_mapping = isinstance(container.value, dict)
    for choice in choices:
        origin, arguments = get_origin(choice), get_args(choice)
        if is_mapping and (dataclasses.is_dataclass(choice) or hasattr(choice, "model_fields")):
            return typing.get_type_hints(choice, include_extras=True).get(name, Any)
        if not isinstance(origin, type) or not arguments or not issubclass(origin, collections.abc.Iterable):
            continue
        if issubclass(origin, collections.abc.Mapping) != is_mapping:
            continue
        if origin is tuple and ... not in arguments:
            return arguments[min(int(name), len(arguments) - 1)]
        return arguments[-1] if is_mapping else arguments[0]
    return Any
