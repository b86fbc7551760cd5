"""Micro-batches whose examples depend on the seed and the step alone."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch.utils.data import DataLoader, Dataset

from recipe_components.data.examples import NOT_TAUGHT
from recipe_components.data.packing import best_fit
from recipe_components.data.stream import StreamItems
from recipe_components.data.worker_signals import leave_signals_to_parent
from recipe_engine.config.spec import Recipe
from recipe_engine.errors import OptionError, RecipeError
from recipe_engine.protocols import ENDLESS, Batch, Span
from recipe_engine.rng import Generators, derive_seed, permutation

log = logging.getLogger(__name__)


class PackedLoader:
    """Lays the examples of a micro-batch end to end in one row, so that nothing is padded.

    Args:
        shuffle: Give each training epoch an order of its own. Validation is always in file order.
        num_workers: Processes that prepare batches ahead. They do not change the batches.
        collate_fn: Makes a batch from a list of examples, in place of laying them end to end.
        pack_length: Fit the training examples into packs of at most this many tokens. Batch sizes then count packs.
        max_packs: Train on only this many of the packs.
        shuffle_buffer: How many examples of a stream are shuffled and packed among themselves. 10,000 by default.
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
        pack_length: PositiveInt | None = None,
        max_packs: PositiveInt | None = None,
        shuffle_buffer: PositiveInt | None = None,
    ) -> None:
        self.dataset = dataset
        self.shuffle_seed = seed if shuffle and training else None
        self.num_workers = num_workers
        self.pack_length = pack_length if training else None
        self.maker = _BatchMaker(dataset, seed, collate_fn or end_to_end)
        self.may_pad = collate_fn is not None
        self.packs: list[list[int]] | None = None
        self.stream: StreamItems | None = None
        self.orders: dict[int, np.ndarray] = {}
        if len(dataset) == ENDLESS:
            if num_workers or max_packs:
                raise OptionError("max_packs" if max_packs else "num_workers", "does not work on a stream. Remove it.")
            self.stream = StreamItems(dataset, shuffle_buffer or 10_000, self._group, self.shuffle_seed)
        elif shuffle_buffer and training:
            raise OptionError("shuffle_buffer", "is only for a stream; other data is shuffled whole. Remove it.")
        elif self.pack_length:
            lengths = np.asarray(dataset.lengths if hasattr(dataset, "lengths") else self.maker.measure())
            self.packs = self._group(lengths)[:max_packs]
            packed = lengths[np.concatenate(self.packs)]
            fullness = packed.sum() / (len(self) * self.pack_length)
            log.info(f"dataloader: {len(packed):,} examples fill {len(self):,} packs to {fullness:.1%}.")

    def __len__(self) -> int:
        return len(self.dataset if self.packs is None else self.packs)

    def read(self, spans: Iterable[Span]) -> Iterator[Batch]:
        if self.stream:
            for span in spans:
                items = map(self.stream.examples, range(span.start, span.stop))
                examples, generators = [example for item in items for example in item], Generators()
                with generators.preserved():
                    generators.seed(derive_seed(self.maker.seed, "stream", span.start))
                    batch = self.maker.collate(examples)
                yield batch
            return
        # A generator of its own, or starting the loader would draw from the one that dropout uses.
        loader = DataLoader(
            self.maker,
            batch_size=None,
            sampler=self._indices(spans),
            num_workers=self.num_workers,
            collate_fn=_unchanged,
            generator=torch.Generator(),
            worker_init_fn=leave_signals_to_parent,
        )
        for batch in loader:
            if isinstance(batch, RecipeError):
                raise batch
            yield batch

    def lengths_in(self, span: Span) -> list[int] | None:
        """The tokens in each of the span's examples or packs, if the data set tells them."""
        if self.stream or not hasattr(self.dataset, "lengths"):
            return None
        members = (self.packs[item] if self.packs else [item] for item in self._items(span))
        return [sum(int(self.dataset.lengths[index]) for index in indices) for indices in members]

    def state_dict(self) -> dict[str, Any]:
        """Only a stream has a position that the step number does not give."""
        return self.stream.state_dict() if self.stream else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.stream:
            self.stream.load_state_dict(state)

    def _group(self, lengths: Any) -> list[list[int]]:
        if self.pack_length:
            return best_fit(lengths, self.pack_length, self.shuffle_seed)
        return [[index] for index in range(len(lengths))]

    def _indices(self, spans: Iterable[Span]) -> Iterator[tuple[int, list[int]]]:
        for span in spans:
            items = self._items(span)
            yield span.epoch, [index for item in items for index in self.packs[item]] if self.packs else items

    def _items(self, span: Span) -> list[int]:
        if self.shuffle_seed is None:
            return list(range(span.start, min(span.stop, len(self))))
        if span.epoch not in self.orders:
            self.orders = {span.epoch: permutation(len(self), self.shuffle_seed, "order", span.epoch)}
        return self.orders[span.epoch][span.start : span.stop].tolist()

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        if options["max_packs"] and not options["pack_length"]:
            yield OptionError("max_packs", "has no effect without pack_length. To cap rows, set dataset.max_rows.")


class _BatchMaker(Dataset[Batch]):
    def __init__(self, dataset: Any, seed: int, collate: Callable[[list[Any]], Batch]) -> None:
        self.dataset = dataset
        self.seed = seed
        self.collate = collate

    def measure(self) -> list[int]:
        return [len(self.dataset[index]["input_ids"]) for index in range(len(self.dataset))]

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


def end_to_end(examples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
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
