"""Reads a classifier's row: its texts and its label."""

import re
from collections.abc import Sequence
from typing import Any

from recipe_components.data.examples import BadRow
from recipe_components.data.fields import as_text, by_folded_name, look_up
from recipe_engine.errors import some, suggest


def texts_in(row: Any, fields: Sequence[str]) -> list[str]:
    if not isinstance(row, dict):
        raise row if isinstance(row, BadRow) else BadRow("a row must be an object.")
    texts = [as_text(look_up(by_folded_name(row), field), field) for field in fields]
    if empty := [field for field, text in zip(fields, texts, strict=True) if not text.strip()]:
        raise BadRow(f"the {empty[0]} is empty. Fill it in.")
    return [text.encode(errors="replace").decode() for text in texts]


def label_in(row: Any, field: str) -> str:
    # Tables turn a column of whole numbers into 1.0 and 2.0 once one cell is empty.
    label = re.sub(r"^(-?\d+)\.0+$", r"\1", texts_in(row, [field])[0].strip())
    if re.fullmatch(r"-?\d*\.\d+", label):
        raise BadRow(f"the label is {label}, which is a score and not a class. Round it, or name it.")
    return label


class LabelPlaces:
    """Finds a label's place among the names. If it `takes_numbers`, a number in the data may be that place."""

    def __init__(self, labels: Sequence[str], takes_numbers: bool) -> None:
        self.labels = labels
        places = {str(place): place for place in range(len(labels))} if takes_numbers else {}
        named = {name: place for place, name in enumerate(labels)}
        # With names such as 1 to 5, a number cannot also be a place.
        self.places = places | named if all(places.get(name, own) == own for name, own in named.items()) else named

    def of(self, label: str) -> int:
        if label not in self.places:
            hint = suggest(label, self.labels, f"They are {some(self.labels, 6)}.")
            raise BadRow(f"the label {label} is not one of the training data's.{hint}")
        return self.places[label]
