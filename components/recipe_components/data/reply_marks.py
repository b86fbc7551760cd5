"""The fields with which a row turns a reply off, or shows that it was made for another objective."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from recipe_components.data.examples import BadRow
from recipe_components.data.fields import folded, is_absent

WEIGHT_KEYS = ("weight", "loss_weight", "loss", "train", "training")

_LOOKS_LIKE_A_MARK = re.compile("loss|train|weight|mask|label|learn|teach|ignore|skip|exclude|supervis")
_TURNS_OFF_WHEN_TRUE = re.compile(r"mask|ignore|skip|exclude|(^|_)not?_")
_TRUTHS = {"true": 1, "false": 0, "1": 1, "0": 0, "1.0": 1, "0.0": 0}


def take_weight(fields: dict[str, Any], what: str) -> int:
    """Take the known marks out of a reply or a part of one, and return 1 if it is to be taught and else 0."""
    weights = set()
    for key in WEIGHT_KEYS:
        if not is_absent(value := fields.pop(key, None)):
            if folded(value) not in _TRUTHS:
                raise BadRow(f"{what} has the {key} {value!r}. Use 1 or true to teach it, and 0 or false not to.")
            weights.add(_TRUTHS[folded(value)])
    return min(weights, default=1)


def unknown_marks(fields: Mapping[str, Any]) -> Iterator[str]:
    """Yield the unused fields whose name and value suggest that they turn a reply, or some of it, off."""
    for name, value in fields.items():
        if _LOOKS_LIKE_A_MARK.search(name) and not is_absent(value):
            truth = None if isinstance(value, list | dict) else _TRUTHS.get(folded(value))
            says_off = truth is not None and (truth == 0 or _TURNS_OFF_WHEN_TRUE.search(name))
            if says_off or isinstance(value, float) or (isinstance(value, list) and value and "label" not in name):
                yield name


def refuse_bad_reply(fields: Mapping[str, Any]) -> None:
    for name in ("label", "kto_tag"):
        if folded(fields.get(name)) == "false":
            raise BadRow(
                f"the row has `{name}: false`, so its reply is an example of what not to say. That is data for KTO, "
                "and this data set would teach the reply. Keep only the rows where it is true."
            )


def is_preference(names: Mapping[str, Any] | set[str]) -> bool:
    return ("chosen" in names and "rejected" in names) or "non_preferred_output" in names


def refuse_preference(fields: Mapping[str, Any]) -> None:
    if is_preference(fields):
        raise BadRow(
            "the row has a chosen and a rejected reply. That is data for DPO, and this data set teaches one reply. To "
            "teach the chosen one, set columns: {response: chosen}, or {messages: chosen} for a whole conversation."
        )
