"""The runs' curves, as plotly's figures."""

import html
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from recipe_components.report.reading import Run, Series
from recipe_engine.metric_names import REWARD

COLORS = ("#2563c9", "#d9611c", "#1f9160", "#9a4cc2", "#c93757", "#0f93ab", "#a58200", "#64707f")
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
_STRETCHES = 750
_MEAN_POINTS = 150


class Chart(NamedTuple):
    """`is_noisy` adds a line of means to a long run, and `from_zero` keeps small wobbles looking small."""

    name: str
    title: str
    unit: str = ""
    is_noisy: bool = False
    from_zero: bool = False


_LOSS = Chart("loss", "Training loss", is_noisy=True)
_OTHERS = (
    Chart(REWARD, "Reward", "the mean over a step's replies", is_noisy=True),
    Chart("rollouts/reply_length", "Reply length", "tokens", is_noisy=True, from_zero=True),
    Chart("rollouts/entropy", "Entropy", "nats a token", is_noisy=True, from_zero=True),
    Chart("rollouts/tied", "Tied groups", "share", is_noisy=True, from_zero=True),
    Chart("lr", "Learning rate", from_zero=True),
    Chart("grad_norm", "Gradient norm", "before clipping", is_noisy=True),
    Chart("tps", "Speed", "tokens a second", is_noisy=True, from_zero=True),
    Chart("mem", "Peak memory", "GiB", from_zero=True),
    Chart("swap/stall_s", "Swap stalls", "seconds a step", is_noisy=True, from_zero=True),
)


def figures(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Make the charts that any run has values for."""
    names = {name for run in runs for split, log in run.logs.items() if split != "training" for name in log}
    scores = sorted(name for name in names - {"val_loss", "val_perplexity"} if name.startswith("val_"))
    validation = [Chart(name, f"Validation {name.removeprefix('val_')}") for name in ("val_loss", *scores)]
    evaluated = dict.fromkeys(name for run in runs for name in run.logs["evaluation"])
    validation += [Chart(name, name, from_zero=True) for name in evaluated]
    found = []
    for chart in (_LOSS, *validation, *_OTHERS):
        if traces := list(_traces(chart, runs, chart in validation)):
            found.append({"chart": chart._asdict(), "traces": traces})
    return found


def _traces(chart: Chart, runs: Sequence[Run], of_validation: bool) -> Iterator[dict[str, Any]]:
    for number, run in enumerate(runs):
        splits = [split for split in run.logs if (split != "training") == of_validation]
        for index, split in enumerate(["evaluation"] if chart.name in run.logs["evaluation"] else splits):
            if series := run.logs[split].get(chart.name):
                label = run.label + (f" ({split.removeprefix('validation_')})" if "_" in split else "")
                dash = _DASHES[(index + number // len(COLORS)) % len(_DASHES)]
                # To plotly, a name is HTML.
                yield from _curve(series, html.escape(label, quote=False), COLORS[number % len(COLORS)], dash, chart)


def _curve(series: Series, name: str, color: str, dash: str, chart: Chart) -> Iterator[dict[str, Any]]:
    steps, values = np.asarray(series.steps), np.asarray(series.values)
    kept = thinned(values)
    line = {"color": color, "dash": dash, "width": 2}
    common = {"name": name, "legendgroup": name, "mode": "lines", "line": line, "marker": {"color": color, "size": 5}}
    trace = common | _points(steps[kept], values[kept])
    if chart.is_noisy and len(values) >= 2 * _MEAN_POINTS:
        yield trace | {"line": line | {"width": 1}, "opacity": 0.35, "showlegend": False}
        yield common | _points(_means(steps), _means(values)) | {"hoverinfo": "skip"}
    else:
        yield trace | {"mode": "lines+markers" if len(values) <= 40 else "lines"}
    # A gap in a line is too easily missed.
    if chart is _LOSS and len(gaps := steps[kept][np.isnan(values[kept])]):
        marks = {"mode": "markers", "marker": {"color": color, "symbol": "x", "size": 8}, "showlegend": False}
        top = np.full(len(gaps), np.fmax.reduce(values, initial=0))
        yield common | marks | _points(gaps, top) | {"hovertemplate": "not finite"}


def thinned(values: np.ndarray) -> np.ndarray:
    """The positions of the ends, and of each stretch's lowest, highest and first NaN, so that no spike is lost."""
    if len(values) <= 3 * _STRETCHES:
        return np.arange(len(values))
    kept = {0, len(values) - 1}
    for stretch in np.array_split(np.arange(len(values)), _STRETCHES):
        is_gap = np.isnan(values[stretch])
        kept.update(stretch[is_gap][:1])
        if len(finite := stretch[~is_gap]):
            kept.update((finite[values[finite].argmin()], finite[values[finite].argmax()]))
    return np.array(sorted(kept))


def _means(values: np.ndarray) -> np.ndarray:
    stretches = np.array_split(values, min(_MEAN_POINTS, len(values) // 10))
    return np.array([np.nan if np.isnan(own).all() else np.nanmean(own) for own in stretches])


def _points(steps: np.ndarray, values: np.ndarray) -> dict[str, Any]:
    return {"x": [int(step) for step in steps], "y": [None if np.isnan(y) else float(y) for y in values]}
