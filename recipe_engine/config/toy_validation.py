"""Keeps the bundled examples from being what a user's own run is judged by."""

import re
from pathlib import Path

from recipe_engine.bundled import bundled_root
from recipe_engine.config.spec import Recipe, Spec
from recipe_engine.config.tree import Findings

_HOLD_OUT = "  validation_fraction: 0.05  # held out to validate on. Or remove this, and add a validation_dataset\n"
_CANNOT_HOLD_OUT = "MediaDataset"


def holding_out(text: str) -> str:
    """Rewrite a bundled recipe to validate on a part of whatever data it is pointed at."""
    training, validation = (re.search(rf"(?m)^{key}:\n(  .*\n)+", text) for key in ("dataset", "validation_dataset"))
    if not (training and validation and "${bundled:" in validation[0]) or _CANNOT_HOLD_OUT in training[0]:
        return text
    return text.replace(f"\n{validation[0]}", "", 1).replace(f"\n{training[0]}", f"\n{training[0]}{_HOLD_OUT}", 1)


def warn_of_toy_validation(recipe: Recipe, findings: Findings) -> None:
    training, validation = (recipe.specs.get(slot) for slot in ("dataset", "validation_dataset"))
    if not (training and validation and _is_bundled(validation)) or _is_bundled(training):
        return
    node = validation.node.children["path"]
    if not node.origin.startswith(str(bundled_root() / "recipes/smoke")):  # Those only show that a feature runs.
        remedy = "Name your own there"
        if "validation_fraction" in training.signature.options:
            remedy += ", or use --validation_dataset null --dataset.validation_fraction 0.05"
        findings.warn(node, f"validation_dataset has the bundled examples, which say nothing of your data. {remedy}.")


def _is_bundled(dataset: Spec) -> bool:
    examples = bundled_root() / "examples"
    paths = (spec.written.get("path") for spec in dataset.family)
    return any(isinstance(path, str) and Path(path).is_relative_to(examples) for path in paths)
