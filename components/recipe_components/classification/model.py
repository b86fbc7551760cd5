"""Any transformers model with a head that classifies."""

import json
import logging
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from recipe_components.classification.dataset import pad_token_of
from recipe_components.models.causal_lm import CausalLM
from recipe_components.models.info import ModelInfo
from recipe_components.models.random_weights import RandomWeights
from recipe_components.models.same_tokenizer import own_tokenizer
from recipe_components.models.weights import Weights
from recipe_components.storage.tensor_files import StoredTensor
from recipe_components.traits import ADAPTER, CLASSIFIER, CLASSIFYING, LABELS, SCORER
from recipe_engine import OptionError, Recipe, RecipeError
from recipe_engine.files import write_atomically

log = logging.getLogger(__name__)

_LABELLING = ("classifier", "score")


class _WithHead(CausalLM):
    """The checkpoint's own head is kept if it has just the `labels`, and otherwise a new one is drawn."""

    auto_class = "AutoModelForSequenceClassification"
    labels: list[str]

    def __init__(self, tokenizer: Any, **options: Any) -> None:
        self.pad_token, self.seed = pad_token_of(tokenizer), options["seed"]
        super().__init__(tokenizer=tokenizer, **options)
        if not ModelInfo(self.module).new_modules:
            self.module.new_modules = [
                name for name, _ in self.module.named_children() if name in ("pre_classifier", *_LABELLING)
            ]

    def adjust(self, config: Any) -> None:
        if getattr(config, "summary_type", None) == "last":
            raise OptionError("", f"is of type {config.model_type}, which would classify from padding. Use another.")
        self.stored_labels = [config.id2label[number] for number in sorted(config.id2label)]
        config.id2label = dict(enumerate(self.labels))
        config.label2id = {name: number for number, name in enumerate(self.labels)}
        config.problem_type = "regression" if len(self.labels) == 1 else "single_label_classification"
        # A decoder classifies from the last token that is not this one.
        config.get_text_config().pad_token_id = self.pad_token
        if hasattr(config, "pad_token_id"):  # A wrapper that lacks the setting would refuse it as it is loaded.
            config.pad_token_id = self.pad_token

    def read_weights(self, files: list[Path]) -> Weights:
        from recipe_components.models.pretrained_weights import PretrainedWeights

        prefix, names = self.module.base_model_prefix, [name for name, _ in self.module.named_parameters()]
        head = {name for name in names if not name.startswith(f"{prefix}.")}
        # A model that was trained on masked words may have no pooler.
        pooler = {name for name in names if name.startswith(f"{prefix}.pooler.")}
        # The rest of a head, such as ModernBERT's, may be pretrained and knows no labels.
        labelling = {name for name in head if name.partition(".")[0] in _LABELLING} or head
        is_kept = self.stored_labels == self.labels
        if not is_kept and sorted(self.stored_labels) == sorted(self.labels):
            log.warning(
                "model: its head has these labels in another order, so a new one is drawn. "
                f"To keep it, set dataset.labels to {json.dumps(self.stored_labels, ensure_ascii=False)}."
            )
        found = PretrainedWeights(self.module, files, optional=head | pooler, unwanted=() if is_kept else labelling)
        new = head | {name for name in pooler if name not in found}
        self.module.new_modules = sorted(
            {f"{prefix}.pooler" if name in pooler else name.partition(".")[0] for name in new}
        )
        return _WithNew(found, RandomWeights(self.module, self.seed))

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        yield from CausalLM.check_options(options, recipe)
        for axis in ("tp_size", "pp_size"):
            if recipe.axis_sizes[axis] > 1:
                yield OptionError("", f"is a classifier, which distributed.{axis} cannot share out. Use dp_shard_size.")


class SequenceClassifier(_WithHead):
    """An encoder or a decoder, with a head for the data's labels: its own if it has just those, or a new one.

    Args:
        options: Those of `CausalLM`.
    """

    provides = (CLASSIFIER,)
    needs: ClassVar = {LABELS: "set dataset._target_ to recipe_components.classification.LabelledDataset."}

    def __init__(self, tokenizer: Any, training_data: Any, output_dir: Path, **options: Any) -> None:
        self.labels = training_data.labels if training_data else _labels_of_run(output_dir)
        super().__init__(tokenizer, **options)
        self.module.export_steps = [partial(write_labels, self.labels)]

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        yield from _WithHead.check_options(options, recipe)
        if "dataloader" in recipe.specs and recipe.specs["dataloader"].options.get("pack_length"):
            yield OptionError(
                "", "gives each text a row of its own, so dataloader.pack_length saves nothing. Remove it."
            )
        for slot in recipe.validation_slots:
            if LABELS not in recipe.specs[slot].traits:
                yield OptionError("", f"cannot be validated on {slot}. Give it the _target_ of `dataset`.")


class SequenceScorer(_WithHead):
    """A reward model: a decoder with a head of one output, its own if it has such a head, or a new one.

    It has the options of `CausalLM`.
    """

    provides = (CLASSIFIER, SCORER)
    own_tokenizer = staticmethod(own_tokenizer)

    def __init__(self, tokenizer: Any, **options: Any) -> None:
        recipe = options["recipe"]
        self.needs_head = recipe.is_of_frozen_model and not recipe.options_of(ADAPTER).get("adapter_path")
        super().__init__(tokenizer, **options)

    def read_weights(self, files: list[Path]) -> Weights:
        weights = super().read_weights(files)
        names = (name for name, _ in self.module.named_parameters())
        if self.needs_head and isinstance(weights, _WithNew) and not all(name in weights.base for name in names):
            raise OptionError(
                "", "has no trained head with one output, so its scores would be random. Name a reward model."
            )
        return weights

    def adjust(self, config: Any) -> None:
        self.labels = [*config.id2label.values()] if len(config.id2label) == 1 else ["reward"]
        super().adjust(config)

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        yield from _WithHead.check_options(options, recipe)
        if recipe.provides(CLASSIFYING):
            yield OptionError("", "has one output, and so no labels. Use SequenceClassifier, or RewardModel.")


class _WithNew:
    def __init__(self, base: Weights, drawn: Weights) -> None:
        self.base, self.drawn = base, drawn

    def __contains__(self, name: str) -> bool:
        return name in self.base or name in self.drawn

    def read(self, name: str) -> Tensor:
        return (self.base if name in self.base else self.drawn).read(name)

    def locate(self, name: str) -> StoredTensor | None:
        return self.base.locate(name) if name in self.base else None


def _labels_of_run(folder: Path) -> list[str]:
    try:
        return json.loads((folder / "labels.json").read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise RecipeError(f"{folder / 'labels.json'} cannot be read. Resuming the run writes it again.") from error


def write_labels(labels: list[str], folder: Path) -> None:
    """Write labels.json, which is needed beside an adapter too, since that has no config to hold the labels."""
    write_atomically(folder / "labels.json", json.dumps(labels, ensure_ascii=False))
