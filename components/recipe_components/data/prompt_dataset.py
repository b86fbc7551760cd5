"""Prompts that the model is to reply to, from local files or from the hub."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recipe_components.data.cache import RowSource
from recipe_components.data.chat_dataset import ChatDataset
from recipe_components.data.examples import Example
from recipe_components.data.hub_dataset import HubDataset, missing_name
from recipe_components.data.prompt_encoding import PromptEncoder
from recipe_components.data.prompt_rows import PROMPTS_HINT, PromptReader
from recipe_components.data.token_store import NOTES, StoredExamples
from recipe_components.data.tokenized_dataset import TokenizedDataset, option_problems
from recipe_components.traits import PROMPTS, ROLLOUTS
from recipe_engine import OptionError, Recipe
from recipe_engine.declarations import LeftOut


class StoredPrompts(StoredExamples):
    """All the prompts of a store, or those at `chosen`. `names` are those of the rows' files."""

    item_name = "prompts"
    checks_context = True

    def __init__(self, folder: Path, chosen: np.ndarray | None, names: Sequence[str]) -> None:
        super().__init__(folder, chosen)
        self.names = names
        with (folder / NOTES).open("rb") as notes:
            sizes, keys = np.array([(len(line), json.loads(line)["key"]) for line in notes], "<i8").T
        self.note_starts = (sizes.cumsum() - sizes)[slice(None) if chosen is None else chosen]
        # The tokens do not tell what the rewards read.
        self.fingerprint = hashlib.sha256(self.fingerprint.encode() + keys.tobytes()).hexdigest()

    def __getitem__(self, index: int) -> Example:
        with (self.folder / NOTES).open("rb") as notes:
            notes.seek(self.note_starts[index])
            note = json.loads(notes.readline())
        example, (file, line) = super().__getitem__(index), note["place"]
        example["prompt"] = note | {"input_ids": example["input_ids"], "place": f"{self.names[file]}:{line}"}
        return example

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredPrompts, (self.folder, self.chosen, self.names)


class PromptRows(TokenizedDataset):
    """What data sets of prompts share, wherever their rows come from. An example has no label, and a `PromptRow`.

    Args:
        options: Those of the rows' source. A prompt over `max_length` is dropped, and `train_on` is refused.
    """

    provides = (PROMPTS,)

    def __init__(self, *source: Any, **options: Any) -> None:
        for problem in _unsuitable(options):
            raise problem
        self.processor = options.get("processor")
        super().__init__(*source, **options)

    def prepare(self, source: RowSource) -> None:
        self.shapes, self.file_names = PromptReader(self.shapes.columns, self.shapes.formats), source.names
        self.encoder = PromptEncoder(self.encoder, self.shapes, self.processor)
        super().prepare(source)

    def open(self, folder: Path, chosen: np.ndarray | None = None) -> StoredExamples:
        return StoredPrompts(folder, chosen, self.file_names)

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        yield from option_problems(options)
        yield from _unsuitable(options)
        if not (recipe.provides(ROLLOUTS) or recipe.is_stored):
            yield OptionError("", "has prompts and no replies. Add `rollouts`, which has the model write them.")


class PromptDataset(PromptRows, ChatDataset):
    """Prompts for `rollouts`, from local files. A row's other fields, such as the right answer, go to the rewards."""

    shapes_hint = PROMPTS_HINT

    def is_row(self, value: Any) -> bool:
        return self.shapes.is_prompt_row(value)


class HubPromptDataset(PromptRows, HubDataset):
    """The rows of `PromptDataset`, from a data set that the `datasets` library loads. A stream needs `max_rows`."""

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        yield from PromptRows.check_options(options, recipe)
        yield from missing_name(options)


def _unsuitable(options: Mapping[str, Any]) -> Iterator[OptionError]:
    if options.get("train_on", "replies") != "replies":
        yield OptionError("train_on", "cannot be chosen for prompts, where only the sampled reply counts. Remove it.")
    if (long := options.get("on_long_row")) == "truncate" and not isinstance(long, LeftOut):
        yield OptionError("on_long_row", "cannot be truncate, which would cut off a prompt's end. Use drop or refuse.")
    if options.get("streaming") and not options.get("max_rows"):
        yield OptionError("streaming", "needs max_rows here, since all prompts are read before training. Set that.")
