"""Pairs of a chosen and a rejected reply, and single replies with a label, from local files or from the hub."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from recipe_components.data.cache import RowSource
from recipe_components.data.chat_dataset import ChatDataset
from recipe_components.data.hub_dataset import HubDataset, missing_name
from recipe_components.data.preference_encoding import PreferenceEncoder, ScoredEncoder
from recipe_components.data.preference_rows import PREFERENCES_HINT, PreferenceReader
from recipe_components.data.preference_store import StoredPreferences
from recipe_components.data.reply_marks import PREFERENCE_FIELDS
from recipe_components.data.token_store import StoredExamples
from recipe_components.data.tokenized_dataset import TokenizedDataset, option_problems
from recipe_components.traits import PAIRWISE, PREFERENCES, SCORER
from recipe_engine import OptionError, Recipe


class PreferenceRows(TokenizedDataset):
    """What data sets of preferences share, wherever their rows come from. An item is a `Preference`.

    Args:
        options: Those of the rows' source. `max_length` is for each side with its prompt, and `train_on` is refused.
    """

    provides = (PREFERENCES,)

    def __init__(self, *source: Any, recipe: Recipe | None = None, **options: Any) -> None:
        for problem in _unsuitable(options):
            raise problem
        self.needs_pairs = recipe is not None and recipe.provides(PAIRWISE)
        self.is_scored = recipe is not None and recipe.provides(SCORER)
        super().__init__(*source, **options)

    def prepare(self, source: RowSource) -> None:
        self.shapes = PreferenceReader(self.shapes.columns, self.shapes.formats)
        kind = ScoredEncoder if self.is_scored else PreferenceEncoder
        self.encoder = kind(self.encoder, self.shapes, self.needs_pairs)
        super().prepare(source)

    def open(self, folder: Path, chosen: np.ndarray | None = None) -> StoredExamples:
        return StoredPreferences(folder, chosen)

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        yield from option_problems(options, PREFERENCE_FIELDS)
        yield from _unsuitable(options)


class PreferenceDataset(PreferenceRows, ChatDataset):
    """Pairs of a chosen and a rejected reply, or single replies with a label, from local files."""

    shapes_hint = PREFERENCES_HINT

    def is_row(self, value: Any) -> bool:
        return PreferenceReader(self.shapes.columns, self.shapes.formats).is_row(value)


class HubPreferenceDataset(PreferenceRows, HubDataset):
    """The rows of `PreferenceDataset`, from a data set that the `datasets` library loads. A stream needs `max_rows`."""

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        yield from PreferenceRows.check_options(options, recipe)
        yield from missing_name(options)


def _unsuitable(options: Mapping[str, Any]) -> Iterator[OptionError]:
    if options.get("train_on", "replies") != "replies":
        yield OptionError(
            "train_on", "cannot be chosen for preferences, where only the judged reply counts. Remove it."
        )
    if options.get("streaming") and not options.get("max_rows"):
        yield OptionError("streaming", "needs max_rows here, since all pairs are read before training. Set that.")
