"""Puts the page together, and writes it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from recipe_components.report.charts import COLORS, figures
from recipe_components.report.reading import Run, Series, read_runs
from recipe_components.report.replies import MOST_ROWS, evaluation_sections
from recipe_components.report.samples import MOST_STEPS, samples_by_prompt
from recipe_engine import RecipeError
from recipe_engine.extras import missing_extra
from recipe_engine.files import write_atomically


def write_report(folders: Sequence[Path], path: Path) -> None:
    try:
        from plotly.offline import get_plotlyjs
    except ModuleNotFoundError as error:
        raise RecipeError(f"recipe-run report {missing_extra('plotly', 'report')}") from error
    if path.is_dir() or (path.exists() and path.suffix not in (".html", ".htm")):
        raise RecipeError(f"--to: {path} exists and is not an HTML page. Name a file such as report.html.")
    if path.exists() and not _is_report(path):
        raise RecipeError(f"--to: {path} exists and is not a report, so it is left alone. Name a new file.")
    runs = read_runs(folders)
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        runs=runs,
        colors=COLORS,
        overview=[_overview(run) for run in runs],
        figures=figures(runs),
        evaluations=list(evaluation_sections(runs)),
        most_rows=MOST_ROWS,
        samples=samples_by_prompt(runs),
        most_steps=MOST_STEPS,
        differences=_differences(runs),
        written=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        plotly=get_plotlyjs(),
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # JSON can hold half a character; UTF-8 cannot.
        write_atomically(path.resolve(), page.encode(errors="replace").decode())
    except OSError as error:
        raise RecipeError(f"--to: {path} cannot be written: {error.strerror}. Name another place.") from error


def _is_report(path: Path) -> bool:
    """Tell whether a file is an earlier report, or is empty, so that nothing is lost with it."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(2**20)
        return not start or " · recipe-run</title>\n<style>".encode() in start
    return False


def _overview(run: Run) -> dict[str, Any]:
    """Sum a run up from its logs, because summary.json lags behind them while it goes on."""
    training = run.logs["training"]
    loss, speed, memory = (training.get(name) for name in ("loss", "tps", "mem"))
    validation = next((log["val_loss"] for log in run.logs.values() if "val_loss" in log), None)
    best = ""
    if validation and not np.isnan(validation.values).all():
        position = int(np.nanargmin(validation.values))
        best = f"{validation.values[position]:.4g} at step {validation.steps[position]:,.0f}"
    return {
        "status": run.summary.get("status", "unknown"),
        "reason": run.summary.get("reason") or "",
        "step": f"{loss.steps[-1]:,.0f}" if loss else "0",
        "loss": "" if not loss else "not finite" if math.isnan(loss.values[-1]) else f"{loss.values[-1]:.4g}",
        "best": best,
        "speed": _figure(speed, np.nanmedian, ",.0f"),
        "memory": _figure(memory, np.nanmax, ".2f"),
    }


def _figure(series: Series | None, reduce: Any, style: str) -> str:
    return format(reduce(series.values), style) if series and not np.isnan(series.values).all() else ""


def _differences(runs: Sequence[Run]) -> dict[str, list[str | None]]:
    """Return each run's value for the keys on which the runs with a readable recipe disagree."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "output_dir")
    differing = (key for key in keys if len({run.settings.get(key) for run in runs if run.settings}) > 1)
    return {key: [run.settings.get(key) for run in runs] for key in sorted(differing)}
