"""Compares a reply with its reference."""

import json
import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from recipe_components.data.examples import BadRow
from recipe_components.evaluation.cases import Words

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3}){1,30}(?!\d)|\d{1,100})(?:\.\d{1,100})?|\.\d{1,100})(?:[eE][-+]?\d\d?\b)?"
# A dash straight after a word or a bracket is a hyphen or a subtraction, and not a sign.
_NUMBER = re.compile(rf"(?P<sign>(?<![\w)])[-\u2212])?[$€£]?(?P<value>{_DIGITS})(?:/(?P<divisor>[1-9]\d{{0,20}}))?")
# Before words, the four signs are a heading in Markdown.
_ANSWER_MARK = re.compile(r"####(?=[ *]*[-\u2212$€£]*\.?\d(?!\d*[.)] +[^\W\d]))|\\boxed\{")
_LATEX_SPACE = re.compile(r"\\[!,]")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_NOT_JSON = object()


def is_exact(reply: Words, reference: Words) -> bool:
    return _composed(reply.text) == _composed(reference.text) and has_same_calls(reply, reference)


def contains(reply: Words, reference: Words) -> bool:
    """Letter case aside. The reference must not be a part of a longer word or number, so 15 does not contain 5."""
    sought, text = (" ".join(_composed(str(own)).casefold().split()) for own in (reference, reply))
    if not sought:
        return not text
    before = (
        r"(?<!\d)(?<!\d[.,/])(?<!(?<!\w)-)"
        if sought[:1].isdigit()
        else "(?<![a-z])"
        if "a" <= sought[:1] <= "z"
        else ""
    )
    after = r"(?![.,/]?\d)" if sought[-1:].isdigit() else "(?![a-z])" if "a" <= sought[-1:] <= "z" else ""
    return bool(re.search(before + re.escape(sought) + after, text))


def final_number(text: str) -> Fraction | None:
    r"""Return the first number after the last `####` or `\boxed{`, or else the last number."""
    *before, rest = _ANSWER_MARK.split(_LATEX_FRACTION.sub(r"\1/\2", _LATEX_SPACE.sub("", text)).replace("{,}", ","))
    if not (found := list(_NUMBER.finditer(rest))):
        return None
    own = found[0] if before else found[-1]
    value = Fraction(own["value"].replace(",", "")) / int(own["divisor"] or 1)
    return -value if own["sign"] else value


def has_final_number(reply: Words, reference: Words) -> bool:
    if (expected := final_number(reference.text)) is None:
        raise BadRow("the reference has no number for final_number to compare with. Choose another metric.")
    return final_number(reply.text) == expected


def is_json(text: str) -> bool:
    return _parsed(text) is not _NOT_JSON


def is_json_object(text: str) -> bool:
    return isinstance(value := _parsed(text), dict) and bool(value)


def share_of_fields(reply: Words, reference: Words) -> float:
    """Return the share of the reference's fields, at any depth, to which the reply gives the same value."""
    if not isinstance(expected := _parsed(reference.text), dict):
        raise BadRow("the reference is not a JSON object, which json_fields needs. Choose another metric.")
    found, wanted = dict(_fields(_parsed(reply.text))), dict(_fields(expected))
    return sum(path in found and found[path] == value for path, value in wanted.items()) / len(wanted)


def has_same_calls(reply: Words, reference: Words) -> bool:
    """The order of calls and of their arguments does not count. Where none is due, none must be made."""
    return sorted(map(_canonical, reply.calls)) == sorted(map(_canonical, reference.calls))


def has_same_tools(reply: Words, reference: Words) -> bool:
    return sorted(call["name"] for call in reply.calls) == sorted(call["name"] for call in reference.calls)


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n")


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=int)  # Python takes NaN and Infinity, which JSON does not have.
    except (ValueError, RecursionError):
        return _NOT_JSON


def _fields(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _fields(item, (*path, key))
    elif value is not _NOT_JSON:
        yield path, _canonical(value)


def _canonical(value: Any) -> str:
    """Write a value so that 2 equals 2.0, and differs from "2". Python alone would take true for 1."""
    whole = json.loads(json.dumps(value, default=str), parse_float=_whole_if_it_is)
    return _composed(json.dumps(whole, sort_keys=True, ensure_ascii=False))


def _whole_if_it_is(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number
