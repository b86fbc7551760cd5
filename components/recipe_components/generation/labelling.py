"""A classifier's answer, which is a label."""

from typing import Any

import torch

from recipe_components.data.examples import BadRow
from recipe_components.generation.choosing import Opened
from recipe_components.lm.generation import room_after

# A tokenizer with no limit gives a number for it that is too large to hand back.
_NO_LIMIT = 2**31 - 1


@torch.no_grad()
def label_of(text: str, model: Any, models: Opened) -> str:
    """Return a text's label with its probability. A long text is cut as those of the training data were."""
    if not text.strip():
        raise BadRow("the text is empty. Give one to label.")
    limit = room_after(0, model, models.max_length or min(models.tokenizer.model_max_length, _NO_LIMIT))
    inputs = models.tokenizer(
        text.encode(errors="replace").decode(), truncation=True, max_length=limit, return_tensors="pt"
    )
    with models.mesh.autocast():
        chance, label = model(**inputs.to(models.mesh.device)).logits[0].float().softmax(0).max(0)
    return f"{model.config.id2label[int(label)]} ({float(chance):.0%})"
