"""Trains each model type in 16 bits with some kinds of weight frozen, so that fp32 weights work beside 16-bit ones.

The gradients must be those of stock transformers in fp32, but for rounding, and the same under swap, bit for bit.
The result must then generate, and be exported.
"""

import argparse
import contextlib
import io
import json
import logging
import multiprocessing
import random
import re
import tempfile
import warnings
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from tiny_models import logits_of, model_types, own_class, save_tiny

import recipe_engine
from recipe_components.checkpoint import export_checkpoint
from recipe_engine import BaseRecipe, Callback, RecipeError
from recipe_engine.cli import main as command_line
from recipe_engine.errors import first_line
from recipe_engine.mesh import DTYPES

Gradients = dict[str, torch.Tensor]
_ATTEMPTS = 4
# Sixteen times the spacing of each type's values. A gradient that is lost, or wrong by a factor, lies at about 1.
TOLERANCES = {"bf16": 2**-3, "fp16": 2**-6}


class Gap(NamedTuple):
    precision: str
    found: float
    allowed: float
    attempt: int


def _rows(attempt: int) -> list[list[int]]:
    return [[token + 10 * attempt for token in row] for row in ([5, 9, 70, 33, 120, 8, 41], [5, 9, 200, 17])]


class Rows(list):
    def __init__(self, attempt: int) -> None:
        super().__init__({"input_ids": row} for row in _rows(attempt))


class Witness(Callback):
    """Keeps the step's gradients."""

    gradients: Gradients

    def after_backward(self, run: BaseRecipe) -> None:
        named = run.model.named_parameters()
        Witness.gradients = {name: own.grad.detach().clone() for name, own in named if own.grad is not None}


def stock_gradients(model_type: str, base: Path, attempt: int = 0, dtype: torch.dtype = torch.float32) -> Gradients:
    model = own_class(model_type).from_pretrained(base, dtype=dtype)
    with torch.device("meta"):  # Loading thaws what an architecture keeps fixed, such as a table of sines.
        fixed = {name for name, own in type(model)(model.config).named_parameters() if not own.requires_grad}
    for name in fixed:
        model.get_parameter(name).requires_grad_(False)
    rows = _rows(attempt)
    logits = torch.cat([logits_of(model, torch.tensor([row]))[0, :-1].float() for row in rows])
    F.cross_entropy(logits, torch.tensor([token for row in rows for token in row[1:]])).backward()
    return {name: own.grad for name, own in model.named_parameters() if own.grad is not None and own.grad.any()}


def splits(names: list[str], each_kind: bool) -> Iterator[list[str]]:
    """Yield the names to freeze. A kind of weight is the same one in every block."""
    kind_of = {name: re.sub(r"\.\d+\.", ".", name) for name in names}
    kinds = sorted(set(kind_of.values()))
    for chosen in [[kind] for kind in kinds] if each_kind else [random.Random(0).sample(kinds, len(kinds) // 2)]:
        yield [name for name in names if kind_of[name] in chosen]
        yield [name for name in names if kind_of[name] not in chosen]


def gradients_from(base: Path, folder: Path, attempt: int = 0, **settings: Any) -> Gradients:
    recipe = {
        "device": "cpu",
        "output_dir": str(folder),
        "model": {"pretrained_model_name_or_path": str(base)},
        "tokenizer": {"_target_": "recipe_components.models.ByteTokenizer"},
        "dataset": {"_target_": f"{__name__}.Rows", "attempt": attempt},
        "optimizer": {"lr": 0.001},
        "clip_grad_norm": None,
        "step_scheduler": {"global_batch_size": 2, "local_batch_size": 2, "max_steps": 1},
        "loggers": {"console": None},
        "callbacks": {"witness": {"_target_": f"{__name__}.Witness"}},
    }
    (path := folder.with_suffix(".yaml")).write_text(json.dumps(recipe | settings))
    recipe_engine.run(path)
    return Witness.gradients


def gap(found: Gradients, expected: Gradients) -> float:
    """Return the distance between the gradients, all in one vector, as a share of the expected one's length."""
    errors = [(found.get(name, 0) - own).norm() for name, own in expected.items()]
    return float(torch.stack(errors).norm() / torch.stack([own.norm() for own in expected.values()]).norm())


def check(model_type: str, base: Path, folder: Path, each_kind: bool) -> Iterator[Gap]:
    """Train each split, in bf16 and fp16 by turns. The first one's result is used, and the second is swapped too."""
    stock = cache(partial(stock_gradients, model_type, base))
    for number, frozen in enumerate(splits(list(stock(0)), each_kind)):
        precision = ("bf16", "fp16")[(number + number // 2) % 2]
        settings: dict[str, Any] = {"precision": precision, "transforms": {"freeze": {"patterns": frozen}}}
        settings |= {"checkpoint": None} if number else {}
        # A fault shows on any tokens. On some, rounding has a router pick another expert.
        for attempt in range(_ATTEMPTS):
            found = gradients_from(base, run := folder / f"run{number}_{attempt}", attempt, **settings)
            assert all(own.dtype is torch.float32 for own in found.values()) and found.keys().isdisjoint(frozen)
            trained = {name: own for name, own in stock(attempt).items() if name not in frozen}
            own, allowed = gap(found, trained), TOLERANCES[precision]
            if own > allowed:  # Some models make much of any rounding, in stock transformers too.
                allowed = max(allowed, 2 * gap(stock(attempt, DTYPES[precision]), trained))
            if own <= allowed:
                break
        yield Gap(precision, own, allowed, attempt)
        if number == 0:
            _use(run, _stock_generates(model_type, base))
        elif number == 1:
            swapped = gradients_from(base, folder / "swapped", attempt, **settings, swap={"prefetch": 1})
            torch.testing.assert_close(swapped, found, rtol=0, atol=0)


def _stock_generates(model_type: str, base: Path) -> bool:
    """A tiny hybrid may have been left with no attention layer, which its KV cache needs."""
    with contextlib.suppress(Exception):
        own_class(model_type).from_pretrained(base).generate(torch.tensor(_rows(0)[:1]), max_new_tokens=2)
        return True
    return False


def _use(run: Path, generates: bool) -> None:
    export_checkpoint(run, run / "exported")
    if not generates:
        return
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(said := io.StringIO()):
        assert not command_line(["generate", str(run), "--prompt", "Hi", "--max-new-tokens", "2"]), said.getvalue()


def _judged(arguments: argparse.Namespace, model_type: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        base = (arguments.bases or Path(folder)) / model_type
        try:
            if not base.exists():
                save_tiny(model_type, base)
        except Exception as error:
            return "not run", first_line(error)
        try:
            gaps = list(check(model_type, base, Path(folder), arguments.each_kind))
        except Exception as error:
            outcome = "refused" if isinstance(error, RecipeError) else "wrong"
            if len(arguments.types) == 1:
                raise
            return outcome, f"{type(error).__name__}: {first_line(error)}"
    worst = max(gaps, key=lambda own: own.found / own.allowed)
    reason = f"A gap of {worst.found:.3f} in {worst.precision}, where {worst.allowed:.3f} is allowed."
    reason += " It took other tokens." if any(own.attempt for own in gaps) else ""
    return "right" if worst.found <= worst.allowed else "far", reason


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="by default, all")
    parser.add_argument("--bases", type=Path, help="a folder that keeps the tiny checkpoints under their types' names")
    parser.add_argument("--each-kind", action="store_true", help="freeze each kind alone, and train it alone")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    _judged(argparse.Namespace(bases=None, each_kind=False, types=[]), "llama")  # So that no process imports anew.
    found: dict[str, list[str]] = {}
    types = arguments.types or model_types()
    # A process for each, since a model whose settings were shrunk blindly may take any memory.
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        for name, (outcome, reason) in zip(types, pool.imap(partial(_judged, arguments), types), strict=True):
            found.setdefault(outcome, []).append(name)
            print(f"{name}: {outcome}. {reason}", flush=True)
    for outcome, names in found.items():
        print(f"| {outcome} | {len(names)} | {', '.join(names)} |")


if __name__ == "__main__":
    main()
