"""Texts with a label each, from local files."""

import copy
import hashlib
import itertools
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch.nn.utils.rnn import pad_sequence

from recipe_components.classification.labels import LabelPlaces, label_in, texts_in
from recipe_components.data.cache import RowSource, refuse_bad_rows
from recipe_components.data.examples import BadRow, Row
from recipe_components.data.fields import folded
from recipe_components.data.file_rows import VOID_BY_KIND_OF_FILE, data_listing
from recipe_components.data.folders import FileListing
from recipe_components.data.prompt_digests import DTYPE, PromptDigests, digest_of
from recipe_components.data.row_sets import RowSet
from recipe_components.data.row_sources import row_source
from recipe_components.data.tally import Tally
from recipe_components.data.text_files import Encoding
from recipe_components.traits import CLASSIFYING, LABELS
from recipe_engine import OptionError, Void
from recipe_engine.config.rows import Rows
from recipe_engine.config.values import InputPath
from recipe_engine.errors import some
from recipe_engine.rng import permutation

# Tokenizers with no limit give a huge number for it.
_NO_LIMIT = 10**8


class _Labelled(NamedTuple):
    row: Row
    texts: list[str]
    label: str


class LabelledDataset:
    """Rows of a text and its label, from any file that `ChatDataset` reads. They are held in memory.

    Args:
        path: A file, a folder, a pattern, or a list of those.
        rows: In place of `path`, the rows themselves. From Python, any sequence of mappings or a `datasets.Dataset`.
        encoding: The code page of files that are not UTF-8, UTF-16 or UTF-32.
        text_field: Or two fields, for a pair of texts.
        label_field: A label is a name or a whole number.
        labels: Their names, in order. A number in the data then stands for the name at that place, from 0. By default
            those of the training data, sorted.
        max_length: Longer texts are cut. By default, at the tokenizer's own limit.
        on_bad_row: Whether a row that cannot be used stops the run or is counted and left out.
        max_rows: Read only this many rows.
        validation_fraction: Hold this share of the training examples out, as a validation set.
        split_seed: Chooses those.
        field: For a JSON object that holds several lists, or a workbook with several sheets, the one to read.
    """

    provides = (LABELS,)
    needs: ClassVar = {CLASSIFYING: "set objective._target_ to recipe_components.classification.Classification."}
    needs_source = True
    free_on_resume = ("path", "rows", "on_bad_row")
    void_options: ClassVar[tuple[Void, ...]] = (
        Void("split_seed", without="validation_fraction"),
        *VOID_BY_KIND_OF_FILE,
    )

    def __init__(
        self,
        tokenizer: Any,
        path: InputPath | Annotated[list[InputPath], Field(min_length=1)] | None = None,
        training_data: Any = None,
        text_field: str | tuple[str, str] = "text",
        label_field: str = "label",
        labels: Annotated[list[str], Field(min_length=2)] | None = None,
        max_length: Annotated[int, Field(ge=4)] | None = None,
        on_bad_row: Literal["refuse", "skip"] = "refuse",
        max_rows: PositiveInt | None = None,
        validation_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None,
        split_seed: NonNegativeInt = 0,
        encoding: Encoding | None = None,
        field: str | None = None,
        rows: Rows | None = None,
    ) -> None:
        if tokenizer is None:
            raise OptionError("", "needs a tokenizer, and the model has none. Name one in `tokenizer`.")
        self.fields = [*([text_field] if isinstance(text_field, str) else text_field), label_field]
        self.pad_token = pad_token_of(tokenizer)
        self.held_out: LabelledDataset | None = None
        listing, tally = data_listing(), Tally()
        given = None if rows is None else row_source(path, rows, self._is_row, "")
        source = given or self.source(path, listing, encoding, field)
        read = list(self._read(itertools.islice(source, max_rows), tally))
        if training_data and labels and labels != training_data.labels:
            raise OptionError("labels", "differs from those of the training data. Remove it.")
        self.labels: list[str] = (
            training_data.labels if training_data else labels or _sorted({row.label for row in read})
        )
        self.takes_numbers: bool = training_data.takes_numbers if training_data else bool(labels)
        limit = max_length or (tokenizer.model_max_length if tokenizer.model_max_length < _NO_LIMIT else None)
        self.kept_rows: list[Row] = []
        self.names = source.names
        self.examples = list(self._encoded(read, tokenizer, limit, tally))
        tally.bad_rows = sorted(tally.bad_rows)[:10]
        refuse_bad_rows(tally, source.names, on_bad_row)
        if len(set(self.labels)) < max(len(self.labels), 2):
            raise OptionError("", f"needs two or more labels that all differ, and has {some(self.labels) or 'none'}.")
        counts = Counter(self.labels[example["label"]] for example in self.examples)
        self.summary = f"{len(self):,} examples: {some((f'{counts[name]:,} {name}' for name in self.labels), 12)}."
        self.warnings = tally.warnings(source.names) + ([] if training_data or labels else _look_alikes(self.labels))
        self.summary += listing.summary
        self.warnings += listing.warnings
        if validation_fraction:
            self._hold_out(max(round(validation_fraction * len(self)), 1), split_seed)

    def source(self, path: Any, listing: FileListing, encoding: Encoding | None, field: str | None) -> RowSource:
        hint = f"It needs {' and '.join(self.fields)}. For other names, set text_field and label_field."
        return row_source(path, None, self._is_row, hint, encoding, field, listing=listing)

    def _is_row(self, value: Any) -> bool:
        return isinstance(value, dict) and folded(self.fields[0]).partition(".")[0] in map(folded, value)

    def _read(self, rows: Iterator[Row], tally: Tally) -> Iterator[_Labelled]:
        for row in rows:
            tally.count("rows")
            try:
                yield _Labelled(row, texts_in(row.value, self.fields[:-1]), label_in(row.value, self.fields[-1]))
            except BadRow as error:
                tally.note_bad(row, str(error))

    def _encoded(
        self, rows: list[_Labelled], tokenizer: Any, limit: int | None, tally: Tally
    ) -> Iterator[dict[str, Any]]:
        places = LabelPlaces(self.labels, self.takes_numbers)
        for row, texts, label in rows:
            try:
                place = places.of(label)
            except BadRow as error:
                tally.note_bad(row, str(error))
                continue
            self.kept_rows.append(row)
            tokens = tokenizer(*texts, return_attention_mask=False, verbose=False)
            if limit and len(tokens["input_ids"]) > limit:
                tally.note("truncated", row)
                tokens = tokenizer(*texts, return_attention_mask=False, truncation=True, max_length=limit)
            yield {**tokens, "label": place}

    def _hold_out(self, count: int, seed: int) -> None:
        if count >= len(self):
            raise OptionError("validation_fraction", f"leaves none of the {len(self)} examples to train on. Lower it.")
        order, held_out = permutation(len(self), seed, "split"), copy.copy(self)
        for part, own in ((held_out, sorted(order[:count])), (self, sorted(order[count:]))):
            part.examples, part.kept_rows = [part.examples[at] for at in own], [part.kept_rows[at] for at in own]
        held_out.summary, held_out.warnings = f"{count:,} examples are held out.", []
        self.held_out = held_out

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps([self.labels, self.examples]).encode()).hexdigest()

    @property
    def row_sets(self) -> list[RowSet]:
        return [RowSet(self.kept_rows, self.names, fields=self.fields)]

    def prompt_digests(self) -> PromptDigests:
        digests = np.array([digest_of(texts_in(row.value, self.fields[:-1])) for row in self.kept_rows], DTYPE)
        return PromptDigests(digests, digests)

    @cached_property
    def lengths(self) -> list[int]:
        return [len(example["input_ids"]) for example in self.examples]

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.examples[index]

    def described(self) -> Iterator[dict[str, Any]]:
        return (example | {"label_name": self.labels[example["label"]]} for example in self.examples)

    def collate(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        """Padded on the right, to the longest of these."""
        rows = {name: [example[name] for example in examples] for name in examples[0] if name != "label"}
        rows["attention_mask"] = [[1] * len(row) for row in rows["input_ids"]]
        return {
            name: pad_sequence(list(map(torch.tensor, own)), True, self.pad_token * (name == "input_ids"))
            for name, own in rows.items()
        } | {"label": torch.tensor([example["label"] for example in examples])}


def pad_token_of(tokenizer: Any) -> int:
    return next((token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id) if token is not None), 0)


def _look_alikes(labels: list[str]) -> list[str]:
    by_letters = defaultdict(list)
    for label in labels:
        by_letters[" ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".").split())].append(label)
    return [
        f"the labels {' and '.join(map(ascii, alike))} are separate classes. If they are one, spell them alike."
        for alike in by_letters.values()
        if len(alike) > 1
    ]


def _sorted(labels: set[str]) -> list[str]:
    return sorted(labels, key=int) if all(re.fullmatch(r"-?\d+", label) for label in labels) else sorted(labels)
