"""95% intervals of a metric, and of the difference between two models on the same rows."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from recipe_components.evaluation.metrics import Metric, mean

_UPPER_QUANTILE = 0.975
_Z = NormalDist().inv_cdf(_UPPER_QUANTILE)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


_UNKNOWN = Estimate(math.nan, math.nan, math.nan)


def estimate(metric: Metric, counts: np.ndarray) -> Estimate:
    """Estimate a metric from its rows' numbers: by Wilson's interval for right or wrong, and else by the jackknife."""
    if not len(counts := counts[counts.any(1)]):
        return _UNKNOWN
    value, (lowest, highest) = metric.total(counts.sum(0)), metric.bounds
    if _is_right_or_wrong(metric, counts):
        return _wilson(value, len(counts))
    return _around(value, _each_left_out(metric, counts), lowest, highest)


def difference(metric: Metric, counts: np.ndarray, base: np.ndarray) -> Estimate:
    """Estimate how much higher a metric is than the base's. Rows are paired, so their difficulty adds no noise."""
    if not (is_shared := counts.any(1) & base.any(1)).any():
        return _UNKNOWN
    counts, base, span = counts[is_shared], base[is_shared], metric.bounds[1] - metric.bounds[0]
    value = metric.total(counts.sum(0)) - metric.total(base.sum(0))
    if not (_is_right_or_wrong(metric, counts) and _is_right_or_wrong(metric, base)):
        return _around(value, _each_left_out(metric, counts) - _each_left_out(metric, base), -span, span)
    changes = counts[:, 0] - base[:, 0]
    return _of_wins(value, int((changes > 0).sum()), int((changes < 0).sum()), len(changes))


def _of_wins(value: float, won: int, lost: int, rows: int) -> Estimate:
    """Give the interval of Bonett and Price (2012), which adds one row that is won and one that is lost."""
    from scipy.special import bdtr

    up, down = (won + 1) / (rows + 2), (lost + 1) / (rows + 2)
    margin = _Z * math.sqrt((up + down - (up - down) ** 2) / (rows + 2))
    ends = [value, up - down - margin, up - down + margin]
    # With a handful of changed rows it can leave out 0 where the exact sign test does not.
    ends += [0.0] if bdtr(min(won, lost), won + lost, 0.5) > 1 - _UPPER_QUANTILE else []
    return Estimate(value, max(min(ends), -1.0), min(max(ends), 1.0))


def _is_right_or_wrong(metric: Metric, counts: np.ndarray) -> bool:
    return metric.total is mean and bool(np.isin(counts, (0, 1)).all())


def _wilson(share: float, rows: int) -> Estimate:
    middle = (share + _Z**2 / (2 * rows)) / (1 + _Z**2 / rows)
    margin = _Z * math.sqrt(share * (1 - share) / rows + (_Z / (2 * rows)) ** 2) / (1 + _Z**2 / rows)
    return Estimate(share, middle - margin if share > 0 else 0.0, middle + margin if share < 1 else 1.0)


def _each_left_out(metric: Metric, counts: np.ndarray) -> np.ndarray:
    sums = counts.sum(0)
    return np.array([metric.total(sums - own) for own in counts] if len(counts) > 1 else [])


def _around(value: float, left_out: np.ndarray, lowest: float, highest: float) -> Estimate:
    from scipy.special import stdtrit

    if not (rows := len(left_out)) or not math.isfinite(value):
        return Estimate(value, lowest, highest)
    with np.errstate(over="ignore", invalid="ignore"):
        margin = float(stdtrit(rows - 1, _UPPER_QUANTILE) * left_out.std() * math.sqrt(rows - 1))
    if margin < 1e-9 and math.isfinite(highest - lowest):
        # All rows agree. A share of others that is too small to have shown up may still score anything.
        unseen = _wilson(0, rows).high
        return Estimate(value, value - unseen * (value - lowest), value + unseen * (highest - value))
    return Estimate(value, max(value - margin, lowest), min(value + margin, highest))
