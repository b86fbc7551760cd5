"""Bytes to lines of text, whatever the file's encoding, line endings or compression."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator

from recipe_components.data.examples import MAX_ROW_CHARACTERS, BadRow, too_large
from recipe_engine import RecipeError

# A byte order mark tells the encoding for certain, so it wins over the one that a recipe names for other files.
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_NOT_TEXT = re.compile("[\udc80-\udcff]")


def _known_encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError as error:
        raise ValueError("must be an encoding, such as utf-8 or cp1252") from error


Encoding = Annotated[str, AfterValidator(_known_encoding)]


def read_lines(raw: Any, name: str, encoding: str | None) -> Iterator[str]:
    """Lines that end in a plain newline. One that is longer than a row may be comes in several pieces."""
    line_number = 1
    try:
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        found = json.detect_encoding(stream.peek(4)[:4])
        chosen = found if encoding is None or found in _MARKED else encoding
        text = io.TextIOWrapper(stream, chosen, errors="surrogateescape")
        while line := text.readline(MAX_ROW_CHARACTERS + 1):
            if not line.isascii() and _NOT_TEXT.search(line):
                raise UnicodeError
            if "\0" in line:
                raise RecipeError(f"{name}:{line_number}: this holds a zero byte, so it is not text. Check the file.")
            yield line.removeprefix("\ufeff")  # Files that were joined keep their marks.
            line_number += line.endswith("\n")
        text.detach()
    except UnicodeError as error:
        # A code page cannot be told from its bytes, and a wrong guess would teach wrong letters.
        raise RecipeError(
            f"{name}:{line_number}: this is not {chosen} text. Save the file as UTF-8, or name its code page, "
            "such as `encoding: cp1252` for Western European Windows."
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise RecipeError(
            f"{name}:{line_number}: the file is damaged or cut short ({error}). Copy it again."
        ) from error


def numbered(lines: Iterator[str]) -> Iterator[tuple[int, str | BadRow]]:
    """Whole lines with their numbers, and a BadRow for each that is too long."""
    for number, line in enumerate(lines, 1):
        if len(line) <= MAX_ROW_CHARACTERS:
            yield number, line
            continue
        yield number, too_large()
        while not line.endswith("\n"):
            line = next(lines, "\n")


def text_rows(lines: Iterator[str], unit: str) -> Iterator[tuple[int, Any]]:
    """Plain text as one row for each "line", "paragraph" or "file"."""
    first, size, held = 0, 0, list[str]()

    def release() -> Iterator[tuple[int, Any]]:
        if held:
            yield first, too_large() if size > MAX_ROW_CHARACTERS else {"text": "".join(held).rstrip()}
        held.clear()

    for number, line in numbered(lines):
        if isinstance(line, BadRow):
            yield number, line
        elif line.strip() or (held and unit == "file"):
            first, size = (first, size + len(line)) if held else (number, len(line))
            if size <= MAX_ROW_CHARACTERS:
                held.append(line)
            if unit == "line":
                yield from release()
        else:
            yield from release()
    yield from release()
