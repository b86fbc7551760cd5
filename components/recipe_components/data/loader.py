"""Micro-batches whose examples depend on the seed and the step alone."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch.utils.data import DataLoader, Dataset

from recipe_components.data.examples import NOT_TAUGHT
from recipe_engine.errors import RecipeError
from recipe_engine.protocols import Batch, Span
from recipe_engine.rng import Generators, derive_seed


class PackedLoader:
    """Lays the examples of a micro-batch end to end in one row, so that nothing is padded.

    Args:
        shuffle: Give each training epoch an order of its own. Validation is always in file order.
        num_workers: Processes that prepare batches ahead. They do not change the batches.
        collate_fn: Makes a batch from a list of examples, in place of packing them.
    """

    free_on_resume = ("num_workers",)

    def __init__(
        self,
        dataset: Any,
        seed: int,
        training: bool,
        shuffle: bool = True,
        num_workers: NonNegativeInt = 0,
        collate_fn: Callable[[list[Any]], Batch] | None = None,
    ) -> None:
        self.dataset = dataset
        self.seed = seed
        self.shuffle = shuffle and training
        self.num_workers = num_workers
        self.maker = _BatchMaker(dataset, seed, collate_fn or pack)

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, spans: Iterable[Span]) -> Iterator[Batch]:
        # A generator of its own, or starting the loader would draw from the one that dropout uses.
        loader = DataLoader(
            self.maker,
            batch_size=None,
            sampler=self._indices(spans),
            num_workers=self.num_workers,
            collate_fn=_unchanged,
            generator=torch.Generator(),
        )
        for batch in loader:
            if isinstance(batch, RecipeError):
                raise batch
            yield batch

    def _indices(self, spans: Iterable[Span]) -> Iterator[tuple[int, list[int]]]:
        epoch, order = None, np.arange(0)
        for span in spans:
            if span.epoch != epoch:
                epoch, order = span.epoch, self._order(span.epoch)
            yield span.epoch, order[span.start : span.stop].tolist()

    def _order(self, epoch: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(len(self))
        # NumPy promises that this older generator never changes, so a run resumes on the same order after an upgrade.
        return np.random.RandomState(derive_seed(self.seed, "order", epoch) % 2**32).permutation(len(self))


class _BatchMaker(Dataset[Batch]):
    def __init__(self, dataset: Any, seed: int, collate: Callable[[list[Any]], Batch]) -> None:
        self.dataset = dataset
        self.seed = seed
        self.collate = collate

    def __getitem__(self, key: tuple[int, list[int]]) -> Batch:
        epoch, indices = key
        generators, examples = Generators(), []
        try:
            with generators.preserved():
                for index in indices:
                    # So that a data set's own randomness is the same in any worker, batch size or restart.
                    generators.seed(derive_seed(self.seed, epoch, index))
                    examples.append(self.dataset[index])
                return self.collate(examples)
        except RecipeError as error:  # Raised in a worker, it would arrive wrapped in a traceback.
            return error


def _unchanged(batch: Batch) -> Batch:
    return batch


def pack(examples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    rows, targets = [], []
    for example in examples:
        _check_packable(example)
        row = torch.as_tensor(example["input_ids"], dtype=torch.long)
        labels = torch.as_tensor(example.get("labels", row), dtype=torch.long).clone()
        if row.ndim != 1 or not len(row) or labels.shape != row.shape:
            raise RecipeError("dataset: an example's input_ids and labels must be flat, not empty, and equally long.")
        if "attention_mask" in example:
            is_real = torch.as_tensor(example["attention_mask"]).bool()
            row, labels = row[is_real], labels[is_real]
        labels[0] = NOT_TAUGHT  # It would be predicted from the end of the example before.
        rows.append(row)
        targets.append(labels)
    lengths = [len(row) for row in rows]
    return {"input_ids": torch.cat(rows)[None], "labels": torch.cat(targets)[None], "example_lengths": lengths}


def _check_packable(example: Any) -> None:
    keys = set(example) if isinstance(example, Mapping) else set()
    if "input_ids" not in keys or keys - {"input_ids", "labels", "attention_mask"}:
        found = ", ".join(sorted(keys)) or f"the type {type(example).__name__}"
        raise RecipeError(
            f"dataset: an example has {found}, but only input_ids, labels and attention_mask can be packed. "
            "Return those, or name a dataloader.collate_fn."
        )
