"""A classifier's answer, which is a label."""

from collections.abc import Sequence
from typing import Any

import torch

from recipe_components.data.examples import BadRow
from recipe_components.generation.choosing import Opened
from recipe_components.lm.generation import room_after

# A tokenizer with no limit gives a number for it that is too large to hand back.
_NO_LIMIT = 2**31 - 1


def label_inputs(texts: Sequence[str], tokenizer: Any, model: Any, max_length: int | None) -> Any:
    """Tokenize a text or a pair. A long one is cut as those of the training data were."""
    limit = room_after(0, model, max_length or min(tokenizer.model_max_length, _NO_LIMIT))
    return tokenizer(*texts, truncation=True, max_length=limit, return_tensors="pt")


@torch.no_grad()
def label_of(text: str, model: Any, models: Opened) -> str:
    """Return a text's label with its probability."""
    if not text.strip():
        raise BadRow("the text is empty. Give one to label.")
    inputs = label_inputs([text.encode(errors="replace").decode()], models.tokenizer, model, models.max_length)
    with models.mesh.autocast():
        chance, label = model(**inputs.to(models.mesh.device)).logits[0].float().softmax(0).max(0)
    return f"{model.config.id2label[int(label)]} ({float(chance):.0%})"
