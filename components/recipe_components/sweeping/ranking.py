"""The metric by which a sweep's runs are compared, and the table of them."""

import logging
from collections.abc import Sequence
from pathlib import Path

from rich.cells import cell_len

from recipe_components.sweeping.record import Line, as_text
from recipe_engine import Recipe, RecipeError
from recipe_engine.config.spec import split_of
from recipe_engine.errors import printable, suggest
from recipe_engine.run_records import read_summary

log = logging.getLogger(__name__)

_WIDEST_VALUE = 40


def expected_metrics(recipes: Sequence[Recipe]) -> list[str]:
    """List the metrics that the runs are known to give, the most telling first. Components may add others."""
    splits = [split_of(slot) for recipe in recipes for slot in recipe.validated_slots]
    prefixes = ["" if split == "validation" else f"{split}/" for split in splits]
    of_validation = [prefix + name for prefix in prefixes for name in ("val_loss", "val_perplexity")]
    return list(dict.fromkeys([*of_validation, "loss"]))


def check_metric(metric: str, expected: Sequence[str]) -> None:
    """Refuse a name that no run can give. One that only a component could add gets a warning."""
    if metric in expected:
        return
    longer = [name for name in expected if name.endswith(f"/{metric}")]
    hint = f" Did you mean {longer[0]}?" if longer else suggest(metric, expected, f"They give {', '.join(expected)}.")
    prefix, _, name = metric.rpartition("/")
    siblings = [own.rpartition("/")[2] for own in expected if own.rpartition("/")[0] == prefix and own != "loss"]
    if not siblings or ("val_loss" in siblings and not name.startswith("val_")):
        raise RecipeError(f"--metric is {metric}, which these runs do not give.{hint}")
    log.warning(f"--metric is {metric}, which the runs give only if one of their components adds it.{hint}")


def ranked(lines: Sequence[Line], metric: str, is_lower_better: bool) -> list[Line]:
    """Return the runs that are done and have a finite value, the best first. Ties keep the grid's order."""
    scored = [line for line in lines if line.is_done and line.metrics.get(metric) is not None]
    return sorted(scored, key=lambda line: line.metrics[metric] or 0, reverse=not is_lower_better)


def table(lines: Sequence[Line], best_first: Sequence[Line], metric: str) -> str:
    """Lay out the runs in order. Those that have no place in it come last, with the reason."""
    places = {line.folder: str(place) for place, line in enumerate(best_first, 1)}
    rows = [["", metric, *lines[0].overrides, "folder", "status"]]
    for line in [*best_first, *(line for line in lines if line.folder not in places)]:
        value = line.metrics.get(metric)
        score = "-" if metric not in line.metrics else "not finite" if value is None else f"{value:.5g}"
        reason = f": {line.reason}" if line.reason and line.status != "finished" else ""
        choices = (_shortened(as_text(choice)) for choice in line.overrides.values())
        rows.append(
            [places.get(line.folder, "-"), score, *choices, line.folder, line.status.replace("_", " ") + reason]
        )
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    padded = ([cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in padded)


def warn_of_unlike_validation(folder: Path, lines: Sequence[Line], metric: str) -> None:
    split, _, name = metric.rpartition("/")
    slot = (split or "validation").replace("validation", "validation_dataset", 1)
    hashes = {(read_summary(folder / line.folder) or {}).get("data_hashes", {}).get(slot) for line in lines}
    if name.startswith("val_") and len(hashes) > 1:
        log.warning(
            f"the runs differ in their validation examples or tokens, so {metric} does not compare them fairly."
        )


def _shortened(text: str) -> str:
    """Keep both ends, since paths differ at one and sentences at the other."""
    half = _WIDEST_VALUE // 2 - 1
    return text if len(text) <= _WIDEST_VALUE else f"{text[: half - 1]}...{text[-half:]}"
