"""One name for each of a run's results, whichever log it is in: `loss`, `val_loss`, `task/exact_match`."""

import math
from collections.abc import Mapping
from typing import Any

# An evaluator's results are logged under this and its name.
EVALUATION = "evaluation_"

# Where a run logs this, its training loss says nothing of how good the model is.
REWARD = "reward/mean"

_LOWER_IS_BETTER = ("loss", "perplexity", "cut_off")


def headline_metrics(split: str, values: Mapping[str, Any]) -> dict[str, float | None]:
    """Return the values of a log's line that say how good the model is. One that is not finite becomes None."""
    if split.startswith(EVALUATION):
        prefix, names = f"{split.removeprefix(EVALUATION)}/", [name for name in values if name != "epoch"]
    else:
        prefix = "" if split in ("training", "validation") else f"{split}/"
        names = [name for name in values if name in ("loss", REWARD) or name.startswith("val_")]
    numbers = {name: values[name] for name in names if isinstance(values[name], int | float)}
    return {prefix + name: value if math.isfinite(value) else None for name, value in numbers.items()}


def is_lower_better(name: str) -> bool:
    return name.endswith(_LOWER_IS_BETTER)
