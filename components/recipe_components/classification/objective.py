"""The loss and the scores of a classifier."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from recipe_components.building import BuiltModel
from recipe_components.classification.model import write_labels
from recipe_components.lm.boundaries import EXAMPLE_PLACES, Places
from recipe_components.lm.mirrors import with_mirrors
from recipe_components.lm.rotation import scale_by_example
from recipe_components.models.info import fixed_rotation_length, position_limit, text_config
from recipe_components.traits import CLASSIFIER, CLASSIFYING
from recipe_engine import BaseRecipe, Callback, RecipeError


class Classification(Callback):
    """Cross-entropy for each example. Validation also gives `val_accuracy`, and `val_f1`, the mean of the labels' F1.

    Args:
        label_smoothing: The share of the target that is spread over all labels, in training.
    """

    provides = (CLASSIFYING,)
    needs: ClassVar = {CLASSIFIER: "set model._target_ to recipe_components.classification.SequenceClassifier."}

    def __init__(self, model: Any, label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0) -> None:
        self.model, self.label_smoothing = model, label_smoothing
        self.labels = list(model.config.id2label.values())
        self.fixed = {"use_cache": False} if getattr(text_config(model), "use_cache", False) else {}
        self.fixed_rotation_length = fixed_rotation_length(model)
        scale_by_example(model)

    def on_start(self, run: BaseRecipe) -> None:
        if run.mesh.ranks.is_first:  # For an export, which has no data to find them in.
            write_labels(self.labels, run.output_dir)

    def count(self, batch: Mapping[str, Tensor]) -> int:
        return len(batch["label"])

    def prepare(self, batch: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs: dict[str, Any] = dict(batch)
        positions, width = position_limit(self.model), batch["input_ids"].shape[1]
        if positions and positions < width:
            raise RecipeError(
                f"A text has {width} tokens, and the model {positions} positions. Set dataset.max_length."
            )
        target = {"label": inputs.pop("label"), "num_tokens": int(batch["attention_mask"].sum())}
        if width > self.fixed_rotation_length:
            inputs[EXAMPLE_PLACES] = Places(batch, inputs)
        return with_mirrors(inputs | self.fixed, BuiltModel.of(self.model)), target

    def loss(self, output: Any, target: Mapping[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        logits, labels = output.logits.float(), target["label"]
        smoothing = self.label_smoothing * self.model.training
        true, predicted = (F.one_hot(own, len(self.labels)) for own in (labels, logits.argmax(1)))
        sums = {"num_tokens": target["num_tokens"], "accuracy": (true * predicted).sum()}
        if not self.model.training:  # For each label.
            sums |= {"num_true": true.sum(0), "num_predicted": predicted.sum(0), "num_right": (true * predicted).sum(0)}
        return F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing), sums

    def from_means(self, means: Mapping[str, Any]) -> dict[str, float]:
        """A label that is neither there nor predicted has no F1."""
        counts = zip(means["num_right"], means["num_true"], means["num_predicted"], strict=True)
        scores = [2 * right / (true + predicted) for right, true, predicted in counts if true + predicted]
        return {"val_accuracy": means["accuracy"], "val_f1": sum(scores) / len(scores)}

    def split(self, batch: Mapping[str, Tensor]) -> list[Mapping[str, Tensor]]:
        if not (half := self.count(batch) // 2):
            return [batch]
        return [{name: item[rows] for name, item in batch.items()} for rows in (slice(half), slice(half, None))]
