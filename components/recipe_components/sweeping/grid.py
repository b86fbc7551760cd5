"""Splits overrides at their commas, and lists every combination of the choices."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from recipe_engine import RecipeError
from recipe_engine.config.reader import read_value
from recipe_engine.config.saved import masked
from recipe_engine.config.tree import Findings, Node
from recipe_engine.config.urls import is_secret_name, secrets_in_urls

MOST_RUNS = 500
_KEEP_COMMA = """If the comma is part of a value, put that value in quotes inside the shell's: "'a,b'"."""


@dataclass(frozen=True)
class Override:
    """One key with one value, as it was typed. `is_choice` says that other runs have other values."""

    key: str
    text: str
    is_choice: bool

    def shown(self, secrets: Iterable[str] = ()) -> Any:
        """Return the value as plain data, with `***` for each secret."""
        names, value = self.key.split("."), _plain(read_value(self.text, self.key, Findings()))
        for name in reversed(names):  # Whether a value is secret may depend on any name above it.
            value = {name: value}
        value = masked(value, secrets)
        for name in names:
            value = value[name]
        return value


def grid_of(overrides: Sequence[tuple[str, str | None]]) -> list[tuple[Override, ...]]:
    """Return the overrides of each run. The last key's choices vary the fastest."""
    axes = []
    for flag, text in overrides:
        if text is None:
            raise RecipeError(f"{flag}: the value is missing. Write its choices with commas between them: 1e-4,3e-4.")
        key, choices = flag.removeprefix("--"), split_choices(text)
        if len(choices) > 1:
            _check_choices(key, text, choices)
        axes.append([Override(key, choice, len(choices) > 1) for choice in choices])
    if (count := math.prod(map(len, axes))) > MOST_RUNS:
        sizes = " x ".join(f"{len(axis)} of {axis[0].key}" for axis in axes if len(axis) > 1)
        raise RecipeError(f"The grid has {count:,} runs ({sizes}), and the limit is {MOST_RUNS}. Give fewer choices.")
    return list(itertools.product(*axes))


def split_choices(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    cuts = [-1, *_outer_commas(text), len(text)]
    return [text] if len(cuts) == 2 else [text[start + 1 : stop].strip() for start, stop in itertools.pairwise(cuts)]


def _outer_commas(text: str) -> Iterator[int]:
    depth, quote, before, is_escaped = 0, "", ",", False
    for at, letter in enumerate(text):
        if quote:
            quote = "" if letter == quote and not is_escaped else quote
            is_escaped = quote == '"' and letter == "\\" and not is_escaped
        # As in YAML, only a value's first letter opens a quote, so an apostrophe is text. After '' the quote goes on.
        elif letter in "'\"" and (before in ",[{" or before == letter == "'" or (before == ":" and depth)):
            quote = letter
        elif letter in "[{(":
            depth += 1
        elif letter in "]})":
            depth = max(depth - 1, 0)
        elif letter == "," and not depth:
            yield at
        before = before if letter.isspace() else letter


def _check_choices(key: str, text: str, choices: Sequence[str]) -> None:
    if "" in choices:
        raise RecipeError(f"--{key} has an empty choice. Put no space after a comma, and write null for no value.")
    if key == "device":
        raise RecipeError("--device takes one device. To run on several at a time, name them in --devices.")
    # Half of a password would not be known for one, and would end up in a folder's name.
    commas = [at for at in _outer_commas(text) if text[at - 1] not in "'\""]
    cuts_url = any(start <= at < stop - 1 for start, stop, _ in secrets_in_urls(text) for at in commas)
    if cuts_url or is_secret_name(key.rpartition(".")[2]):
        raise RecipeError(f"--{key} has a comma in a secret, and a secret cannot be a choice. {_KEEP_COMMA}")


def _plain(node: Node) -> Any:
    if isinstance(node.value, list):
        return [_plain(item) for item in node.value]
    if isinstance(node.value, dict):
        return {name: _plain(item) for name, item in node.value.items()}
    is_beyond_json = isinstance(node.plain, float) and not math.isfinite(node.plain)
    return node.value if is_beyond_json else node.plain
