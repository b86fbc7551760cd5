"""Bytes to lines of text, whatever the file's encoding, line endings or compression."""

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator

from recipe_components.data.examples import MAX_ROW_CHARACTERS, BadRow, too_large
from recipe_engine import RecipeError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd")

# A frame of data, or a skippable one, which is what pzstd starts a file with.
_ZSTD_START = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
# A byte order mark tells the encoding for certain, so it wins over the one that a recipe names for other files.
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
# Python counts these as text encodings, though no file is saved in them.
_NOT_FOR_FILES = ("idna", "punycode", "raw-unicode-escape", "unicode-escape", "undefined")
_NOT_TEXT = re.compile("[\udc80-\udcff]")


def _known_encoding(name: str) -> str:
    with suppress(LookupError, ValueError):
        io.TextIOWrapper(io.BytesIO(), name)  # Unlike the lookup, it refuses codecs such as hex and rot13.
        if (known := codecs.lookup(name).name) not in _NOT_FOR_FILES:
            return known
    raise ValueError("must be an encoding of text, such as utf-8 or cp1252")


Encoding = Annotated[str, AfterValidator(_known_encoding)]


def plain_name(name: str) -> str:
    """Return a file's name in lower case, less the suffix of its compression."""
    stem, dot, suffix = name.lower().rpartition(".")
    return stem if dot + suffix in COMPRESSED_SUFFIXES else name.lower()


def _decompressed(raw: Any) -> Any:
    start = raw.peek(4)
    if _ZSTD_START.match(start):
        # By default zstd refuses a window over 128 MiB, and large corpora are made with `--long=31`.
        window = zstd.DecompressionParameter.window_log_max
        return zstd.ZstdFile(raw, options={window: window.bounds()[1]})
    return gzip.GzipFile(fileobj=raw) if start.startswith(b"\x1f\x8b") else raw


def read_lines(raw: Any, name: str, encoding: str | None) -> Iterator[str]:
    """Lines that end in a plain newline. One that is longer than a row may be comes in several pieces."""
    line_number = 1
    try:
        stream = _decompressed(raw)
        found = json.detect_encoding(stream.peek(4)[:4])
        # With no mark, `utf-16` does not say which byte comes first, and what was found does.
        chosen = found if encoding is None or found in _MARKED or found.startswith(f"{encoding}-") else encoding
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
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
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
    held = None
    for number, line in numbered(lines):
        if isinstance(line, BadRow):
            yield number, line
        elif unit == "line":
            if line.strip():
                yield number, {"text": line.rstrip()}
        elif line.strip() or (held and unit == "file"):
            held = held or _HeldText(number)
            held.add(line)
        elif held:
            yield held.row()
            held = None
    if held:
        yield held.row()


class _HeldText:
    """The lines of one row. A run of like blank lines is only counted, since it is dropped if no text follows."""

    def __init__(self, first_line: int) -> None:
        self.first_line = first_line
        self.text = io.StringIO()
        self.blank, self.repeats = "", 0
        self.size = 0
        self.is_too_large = False

    def add(self, line: str) -> None:
        self.size += len(line)
        if self.size > MAX_ROW_CHARACTERS:
            self.is_too_large |= bool(line.strip())
        elif line == self.blank:
            self.repeats += 1
        else:
            self.text.write(self.blank * self.repeats)
            self.blank, self.repeats = ("", 0) if line.strip() else (line, 1)
            if not self.repeats:
                self.text.write(line)

    def row(self) -> tuple[int, Any]:
        return self.first_line, too_large() if self.is_too_large else {"text": self.text.getvalue().rstrip()}
