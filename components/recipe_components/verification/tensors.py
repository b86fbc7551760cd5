"""Compares tensors a piece at a time, and tells rounding from any other difference."""

import math
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from recipe_components.building.built_model import NamedWeights
from recipe_components.storage.tensor_files import StoredTensor, rows_of
from recipe_components.verification.findings import Findings
from recipe_engine.errors import some

Likeness = Literal["same", "rounded", "other", "unknown"]
# Of a tensor's largest value. Merging in another order, or on another device, differs by this much.
_ARITHMETIC = 1e-5


def likeness(own: Tensor | StoredTensor, found: Tensor | StoredTensor, bits: float | None = None) -> Likeness:
    """Compare two tensors. `bits` is what a quantized one takes for each weight."""
    if tuple(own.shape) != tuple(found.shape):
        return "other"
    kind = torch.finfo(found.dtype if found.dtype.is_floating_point else torch.float32)
    is_same, error, size = True, 0.0, 0.0
    for expected, actual in zip(rows_of(own), rows_of(found), strict=True):
        if torch.equal(expected, actual):
            size += float(expected.square().sum()) if bits else 0
            continue
        gap, scale = (actual - expected).abs_(), expected.abs()
        slack = _ARITHMETIC * float(scale.max())
        is_same = is_same and float(gap.max()) <= slack
        if bits:
            error, size = error + float(gap.square_().sum()), size + float(scale.square_().sum())
        elif not (gap <= scale.add_(kind.smallest_normal).mul_(kind.eps).add_(slack)).all():
            return "other"
    # Each of llama.cpp's types stays within half of this.
    if bits and not math.sqrt(error) <= 2 ** (2.5 - bits) * math.sqrt(size):
        return "other"
    return "same" if is_same else "rounded"


def judge_tensors(
    findings: Findings,
    subject: str,
    own: NamedWeights,
    found: Mapping[str, Tensor | StoredTensor],
    bits: Mapping[str, float],
) -> Likeness:
    """Compare every tensor of the run with the one of its name. `bits` has the quantized ones."""
    if missing := [name for name in own if name not in found]:
        strays = [name for name in found if name not in own]
        instead = f" It has {some(strays, 1)}, which match nothing in the model." if strays else ""
        findings.add("FAILED", subject, f"it lacks {len(missing)} of {len(own)} tensors: {some(missing, 2)}.{instead}")
        return "other"
    verdicts = {name: likeness(value, found[name], bits.get(name)) for name, value in own.items()}
    if wrong := [name for name, verdict in verdicts.items() if verdict == "other"]:
        findings.add("FAILED", subject, f"{some(wrong)} differ from the run's by more than rounding.")
        return "other"
    is_rounded = "rounded" in verdicts.values()
    findings.add("ok", subject, f"all {len(own)} tensors are the run's{', rounded' if is_rounded else ''}.")
    return "rounded" if is_rounded else "same"
