"""Texts with a label each, from the Hugging Face hub."""

from typing import Any, ClassVar

from recipe_components.classification.dataset import LabelledDataset
from recipe_components.data.cache import RowSource
from recipe_components.data.hub_dataset import HubRows, load_rows
from recipe_engine import Void
from recipe_engine.config.values import NameOrPath


class HubLabelledDataset(LabelledDataset):
    """The rows of `LabelledDataset`, from a data set that the `datasets` library loads. It needs the `hub` extra.

    Args:
        name: A data set on the hub, or a folder laid out like one.
        subset: One of its configurations.
        split: This may be a slice, such as `train[:10%]`.
        revision: A branch, tag or commit.
        options: Those of `LabelledDataset`, less those about files.
    """

    extra_by_module: ClassVar = {"datasets": "hub"}
    void_options = (
        Void("split_seed", without="validation_fraction"),
        Void(
            "path", "rows", "encoding", "field", when=lambda options, recipe: True, reason="on a hub's rows. Remove it."
        ),
    )

    def __init__(
        self,
        name: NameOrPath,
        subset: str | None = None,
        split: str = "train",
        revision: str | None = None,
        **options: Any,
    ) -> None:
        self.rows = HubRows(load_rows(name, subset, split=split, revision=revision), name, None)
        options |= {"path": name, "rows": None}
        super().__init__(**options)

    def source(self, *_: Any) -> RowSource:
        return self.rows
