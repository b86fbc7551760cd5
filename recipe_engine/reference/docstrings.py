"""A target's description and those of its options, from docstrings with an `Args:` section."""

import inspect
import re
from collections.abc import Callable
from typing import Any

_HEADING = re.compile(
    r"^(Args|Arguments|Parameters|Keyword [Aa]rgs|Attributes|Returns|Raises|Examples?)::?[ \t]*$", re.M
)
_OPTION_HEADINGS = ("Args", "Arguments", "Parameters", "Keyword Args", "Keyword args")
# A name, perhaps with its type in brackets, and all the lines that are indented further.
_ENTRY = re.compile(r"^( +)\*{0,2}(\w+)(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", re.M)


def paragraphs_of(target: Callable[..., Any]) -> list[str]:
    """Return the paragraphs before a docstring's first section or Sphinx directive, each in one line."""
    opening = _HEADING.split(inspect.cleandoc(target.__doc__ or ""))[0].partition("\n.. ")[0]
    return [" ".join(paragraph.split()) for paragraph in opening.split("\n\n") if paragraph.strip()]


def descriptions_of(target: Callable[..., Any]) -> dict[str, str]:
    """Return each option's description. A class also has those of its parents, to which it may hand options on."""
    owners = [own for kind in getattr(target, "__mro__", ()) for own in (kind, vars(kind).get("__init__"))] or [target]
    found: dict[str, str] = {}
    for owner in filter(None, owners):
        _, *sections = _HEADING.split(inspect.cleandoc(owner.__doc__ or ""))
        for heading, body in zip(sections[::2], sections[1::2], strict=True):
            for _, name, text in _ENTRY.findall(body) if heading in _OPTION_HEADINGS else ():
                found.setdefault(name, " ".join(text.split()))
    return found
