"""A classifier's answer, which is a label."""

from collections.abc import Sequence
from typing import Any

import torch

from recipe_components.data.examples import BadRow
from recipe_components.generation.loading import RunModels
from recipe_components.lm.generation import room_after
from recipe_engine import Recipe, RecipeError


def check_labelling(recipe: Recipe, flags_for_text: Sequence[str]) -> None:
    if flags_for_text:
        raise RecipeError(f"--{flags_for_text[0]} is for a model that writes, and this is a classifier. Leave it out.")
    if not isinstance(recipe.specs["dataset"].options.get("text_field", ""), str):
        raise RecipeError("This classifier takes a pair of texts, and a prompt is one. Load its model/ in Python.")


@torch.no_grad()
def label_of(text: str, model: Any, models: RunModels) -> str:
    """Return a text's label with its probability. A long text is cut as those of the training data were."""
    if not text.strip():
        raise BadRow("the text is empty. Give one to label.")
    limit = models.recipe.specs["dataset"].options.get("max_length") or models.tokenizer.model_max_length
    limit = room_after(0, model, limit)
    inputs = models.tokenizer(
        text.encode(errors="replace").decode(), truncation=True, max_length=limit, return_tensors="pt"
    )
    with models.mesh.autocast():
        chance, label = model(**inputs.to(models.mesh.device)).logits[0].float().softmax(0).max(0)
    return f"{model.config.id2label[int(label)]} ({float(chance):.0%})"
