"""The metric by which a sweep's runs are compared, and the table of them."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from recipe_components.sweeping.record import Line, as_text
from recipe_components.traits import ROLLOUTS
from recipe_engine import Recipe, RecipeError
from recipe_engine.config.spec import split_of
from recipe_engine.errors import printable, suggest
from recipe_engine.metric_names import REWARD

log = logging.getLogger(__name__)

_WIDEST_VALUE = 40
# The contents of each run's summary.json, by its folder.
Summaries = Mapping[str, Mapping[str, Any]]


def check_metric(metric: str, recipes: Sequence[Recipe]) -> None:
    """Refuse a name that no run can give. Some names are known only once a run has given them."""
    known, prefix, name = ["loss"], *metric.rpartition("/")[::2]
    may_be_added = False
    for recipe in recipes:
        known += [REWARD] if recipe.provides(ROLLOUTS) else []
        for split in map(split_of, recipe.validated_slots):
            own = "" if split == "validation" else split
            known += [f"{own}/{name}".lstrip("/") for name in ("val_loss", "val_perplexity")]
            may_be_added |= prefix == own and name.startswith("val_")
        for own, metrics in _evaluators(recipe).items():
            is_listed = bool(metrics) and all(isinstance(name, str) and name.isidentifier() for name in metrics)
            if prefix == own and not is_listed:
                return
            known += [f"{own}/{name}" for name in ([*metrics, "cut_off"] if is_listed else ["<its metric>"])]
    if metric in known:
        return
    known = list(dict.fromkeys(known))
    longer = [own for own in known if own.endswith(f"/{metric}")]
    hint = f" Did you mean {longer[0]}?" if longer else suggest(metric, known, f"They give {', '.join(known)}.")
    if not may_be_added:
        raise RecipeError(f"--metric is {metric}, which these runs do not give.{hint}")
    log.warning(f"--metric is {metric}, which the runs give only if one of their components adds it.{hint}")


def usual_metric(lines: Sequence[Line], recipes: Sequence[Recipe]) -> str:
    """Return the first evaluator's first metric, else the first validation loss, else the training loss."""
    given = [name for line in sorted(lines, key=lambda line: not line.is_done) for name in line.metrics]
    evaluators = [f"{name}/" for recipe in recipes for name in _evaluators(recipe)]
    of_evaluators = (name for prefix in evaluators for name in given if name.startswith(prefix))
    of_validation = (name for name in given if name.endswith("val_loss"))
    return next(of_evaluators, None) or next(of_validation, REWARD if REWARD in given else "loss")


def _evaluators(recipe: Recipe) -> dict[str, Any]:
    specs = ((path.partition(".")[2], spec) for path, spec in recipe.specs.items() if path.startswith("evaluators."))
    return {name: spec.settings.get("metrics") for name, spec in specs}


def ranked(lines: Sequence[Line], metric: str, is_lower_better: bool) -> list[Line]:
    """Return the runs that are done and have a finite value, the best first. The lower val_loss breaks a tie."""

    def merits(line: Line) -> tuple[float, float]:
        value, loss = line.metrics[metric] or 0, line.metrics.get("val_loss")
        return value if is_lower_better else -value, math.inf if loss is None else loss

    return sorted((line for line in lines if line.is_done and line.metrics.get(metric) is not None), key=merits)


def table(lines: Sequence[Line], best_first: Sequence[Line], metric: str, summaries: Summaries) -> str:
    """Lay out the runs in order. Those that have no place in it come last, with the reason."""
    places = {line.folder: str(place) for place, line in enumerate(best_first, 1)}
    names = dict.fromkeys([metric, *("val_loss" for line in lines if "val_loss" in line.metrics)])
    rows = [["", *names, *lines[0].overrides, "folder", "status"]]
    for line in [*best_first, *(line for line in lines if line.folder not in places)]:
        scores = (_score(line, name, summaries.get(line.folder, {})) for name in names)
        choices = (_shortened(as_text(choice)) for choice in line.overrides.values())
        status = line.status.replace("_", " ") + (
            f": {line.reason}" if line.reason and line.status != "finished" else ""
        )
        rows.append([places.get(line.folder, "-"), *scores, *choices, line.folder, status])
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    padded = ([cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in padded)


def _score(line: Line, metric: str, summary: Mapping[str, Any]) -> str:
    """Write a value, with its 95% interval if an evaluator has given one."""
    if (value := line.metrics.get(metric)) is None:
        return "not finite" if metric in line.metrics else "-"
    evaluator, _, name = metric.partition("/")
    low, high = summary.get("evaluations", {}).get(evaluator, {}).get("intervals", {}).get(name, (None, None))
    return f"{value:.5g}" + ("" if None in (low, high) else f" ({low:.3g} to {high:.3g})")


def warn_of_unlike_examples(lines: Sequence[Line], metric: str, summaries: Summaries) -> None:
    prefix = metric.rpartition("/")[0]
    slot = (prefix or "validation").replace("validation", "validation_dataset", 1)
    found = [summaries.get(line.folder, {}) for line in lines]
    hashes = {own.get("evaluator_hashes", {}).get(prefix) or own.get("data_hashes", {}).get(slot) for own in found}
    if metric != "loss" and len(hashes) > 1:
        log.warning(f"the runs were scored on different examples or tokens, so {metric} does not compare them fairly.")


def _shortened(text: str) -> str:
    """Keep both ends, since paths differ at one and sentences at the other."""
    half = _WIDEST_VALUE // 2 - 1
    return text if len(text) <= _WIDEST_VALUE else f"{text[: half - 1]}...{text[-half:]}"
