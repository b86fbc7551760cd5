"""Rows from JSON: one to a line, in an array, or in an array that an object holds. None is read whole."""

import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from recipe_components.data.examples import MAX_NESTING, MAX_ROW_CHARACTERS, BadRow, too_deep, too_large
from recipe_components.data.fields import WrittenNumber, check_nesting
from recipe_components.data.text_files import numbered, plain_name
from recipe_engine import RecipeError
from recipe_engine.errors import some

_SPACE = re.compile(r"\s*")
_READ_AHEAD = 2**16


def _written_number(text: str) -> WrittenNumber:
    number = WrittenNumber(text)
    number.text = text
    return number


_DECODER = json.JSONDecoder(parse_float=_written_number, strict=False)


def parse_json(text: str, what: str = "this") -> Any:
    try:
        value = _DECODER.decode(text)
    except RecursionError as error:
        raise too_deep() from error
    except ValueError as error:
        raise BadRow(f"{what} is not valid JSON: {_cause(error)}.") from error
    if text.count("[") + text.count("{") > MAX_NESTING and isinstance(value := _unless_too_deep(value), BadRow):
        raise value
    return value


def _unless_too_deep(value: Any) -> Any:
    """The json module reads deeper values than can be pickled for a worker, or rendered by a template."""
    try:
        check_nesting(value)
    except BadRow as error:
        return error
    return value


def _cause(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "a number is too long"
    return f"{error.msg.removesuffix(' at').lower()} at {error.doc[error.pos : error.pos + 20]!r}"


def json_rows(
    lines: Iterator[str], name: str, is_row: Callable[[Any], bool], field: str | None
) -> Iterator[tuple[int, Any]]:
    """The layout is told from the content, since `.json` and `.jsonl` are often mixed up."""
    blanks, first = 0, ""
    for first in lines:
        if first.strip():
            break
        blanks += first.endswith("\n")
    else:
        return iter(())
    lines = itertools.chain(itertools.repeat("\n", blanks), [first], lines)
    if field is None and _has_a_row_per_line(first.strip(), name, is_row):
        return _line_rows(lines)
    return ((line, _unless_too_deep(row)) for line, row in _Document(lines, name, is_row, field).rows())


def _has_a_row_per_line(first: str, name: str, is_row: Callable[[Any], bool]) -> bool:
    is_named_so = plain_name(name).endswith((".jsonl", ".ndjson"))
    try:
        return is_row(parse_json(first)) if len(first) < MAX_ROW_CHARACTERS else is_named_so and first[0] != "["
    except BadRow:
        return is_named_so and first != "{" and not first.startswith("[")


def _line_rows(lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    for number, line in numbered(lines):
        try:
            if isinstance(line, BadRow):
                raise line
            if line.strip():
                yield number, parse_json(line.strip())
        except BadRow as error:
            yield number, error


class _Document:
    """Walks the outer brackets itself, and leaves each row to the json module."""

    def __init__(self, lines: Iterator[str], name: str, is_row: Callable[[Any], bool], field: str | None) -> None:
        self.lines = lines
        self.name = name
        self.is_row = is_row
        self.field = field
        self.buffer = ""
        self.position = 0
        self.characters_read = 0
        self.line = 1

    def rows(self) -> Iterator[tuple[int, Any]]:
        while opening := self._peek():
            if opening == "[" and self.field is None:
                yield from self._items()
            elif opening == "{":
                yield from self._object()
            else:
                raise self._refusal(f"expected {'{' if self.field else '{ or ['} here")

    def _items(self) -> Iterator[tuple[int, Any]]:
        for _ in self._members("[]"):
            yield self.line, self._value()

    def _object(self) -> Iterator[tuple[int, Any]]:
        """The rows of the one list that it holds, or else the object itself. No more than a row's worth is kept."""
        line, held, source = self.line, dict[str, Any](), None
        limit = self.characters_read + MAX_ROW_CHARACTERS
        for _ in self._members("{}"):
            key, kept = self._value(), held if self.characters_read <= limit else {}
            if not isinstance(key, str) or not self._take(":"):
                raise self._refusal("expected a quoted name and a colon")
            if self._peek() != "[":
                kept[key] = self._value()
                continue
            items = self._items()
            first = list(itertools.islice(items, 1))
            holds_rows = bool(first) and self.is_row(first[0][1]) and not self.is_row(held)
            if key == self.field or (self.field is None and holds_rows):
                if source is not None:
                    raise RecipeError(f"{self.name}: both {source} and {key} hold rows. Choose with `field: {source}`.")
                source = key
                yield from itertools.chain(first, items)
            else:
                others = (item for _, item in itertools.chain(first, items))
                kept[key] = [item for item in others if self.field is None and self.characters_read <= limit]
        if source is None and self.field:
            raise RecipeError(f"{self.name}:{line}: there is no list named {self.field}, only {some(held, 12)}.")
        if source is None and self.characters_read > limit:
            remedy = "" if self.is_row(held) else f" It has {some(held)}. If one lists the rows, name it in `field`."
            yield line, BadRow(f"{too_large()}{remedy}")
        elif source is None:
            yield line, held

    def _members(self, brackets: str) -> Iterator[None]:
        """Stops before each member, for the caller to read it."""
        self._take(brackets[0])
        while not self._take(brackets[1]):
            yield
            if not self._take(",") and self._peek() != brackets[1]:
                raise self._refusal(f"expected a comma or {brackets[1]}" if self._peek() else "the file ends too early")

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
                # A number near the buffer's end may go on in the next piece.
                if len(self.buffer) - end > 2 or not self._read_more():
                    break
            except RecursionError as error:
                raise RecipeError(f"{self.name}:{self.line}: {too_deep()}") from error
            except ValueError as error:
                at = getattr(error, "pos", self.position)
                is_cut = "Unterminated" in str(error) or len(self.buffer) - at < 16
                if is_cut and len(self.buffer) - self.position > MAX_ROW_CHARACTERS:
                    raise RecipeError(f"{self.name}:{self.line}: {too_large()}") from error
                if not (is_cut and self._read_more()):
                    self._advance(at)
                    raise self._refusal(_cause(error)) from error
        size = end - self.position
        self._advance(end)
        return too_large() if size > MAX_ROW_CHARACTERS else value

    def _peek(self) -> str:
        while True:
            space = _SPACE.match(self.buffer, self.position)
            self._advance(space.end() if space else self.position)
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def _take(self, character: str) -> bool:
        is_there = self._peek() == character
        self._advance(self.position + is_there)
        return is_there

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.characters_read += position - self.position
        self.position = position

    def _read_more(self) -> bool:
        """Doubles what is waiting, so that a long row is not parsed again for every line of it."""
        waiting, more, size = self.buffer[self.position :], io.StringIO(), 0
        while size < max(len(waiting), _READ_AHEAD) and (line := next(self.lines, None)) is not None:
            size += more.write(line)
        if size:
            self.buffer, self.position = waiting + more.getvalue(), 0
        return size > 0

    def _refusal(self, cause: str) -> RecipeError:
        return RecipeError(f"{self.name}:{self.line}: this is not valid JSON: {cause}.")
