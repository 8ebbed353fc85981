"""95% intervals and paired tests, by a jackknife that leaves out one cluster of cells at a time.

Every measure is a ratio of two sums over cells. `parts` is [cells, 2]: what each cell adds to the numerator
and to the denominator. For a mean, that is its score and 1. `clusters` is [cells], numbered from 0.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_ROUNDING = 1e-12  # a standard error below this part of the value is rounding, not spread


class Estimate(NamedTuple):
    value: float
    low: float = math.nan
    high: float = math.nan


def estimate(parts: np.ndarray, clusters: np.ndarray) -> Estimate:
    """The interval is NaN with fewer than two clusters."""
    totals = _totals(parts, clusters)
    totals = totals[totals[:, 1] > 0]
    value, count = _ratio(totals), len(totals)
    if count < 2:
        return Estimate(value)
    error, t = _standard_error(_without_each(totals), value), _critical(count)
    if not ((parts[:, 0] >= 0) & (parts[:, 0] <= parts[:, 1])).all() or (not error and 0 < value < 1):
        return Estimate(value, value - t * error, value + t * error)
    # Wilson's interval, for as many independent answers as would give this error. Unlike value ± t * error,
    # it holds near 0 and 1, and has a width when every answer is right.
    spread = value * (1 - value)
    weight = t**2 * (error**2 / spread if error and spread else 1 / count)
    centre, half = value + weight / 2, math.sqrt(weight * spread + weight**2 / 4)
    low, high = (centre - half) / (1 + weight), (centre + half) / (1 + weight)
    return Estimate(value, min(max(low, 0.0), value), max(min(high, 1.0), value))


def difference(parts: np.ndarray, baseline: np.ndarray, clusters: np.ndarray) -> tuple[Estimate, float]:
    """The paired difference from `baseline`, and its two-sided p value."""
    from scipy.special import stdtr

    ours, theirs = _totals(parts, clusters), _totals(baseline, clusters)
    used = (ours[:, 1] > 0) | (theirs[:, 1] > 0)
    value, count = _ratio(ours) - _ratio(theirs), int(used.sum())
    if min(np.count_nonzero(side[:, 1]) for side in (ours, theirs)) < 2:
        return Estimate(value), math.nan
    error = _standard_error(_without_each(ours[used]) - _without_each(theirs[used]), value)
    # If every cluster differs by the same amount, t is infinite, and the sign test is what is left.
    p = 2 * stdtr(count - 1, -abs(value) / error) if error else 0.5 ** (count - 1) if value else 1
    half = _critical(count) * error
    return Estimate(value, value - half, value + half), float(p)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction for making all these tests. A NaN is no test, and stays NaN."""
    tested = sorted((p, index) for index, p in enumerate(p_values) if not math.isnan(p))
    corrected, least = [math.nan] * len(p_values), 0.0
    for rank, (p, index) in enumerate(tested):
        corrected[index] = least = min(1.0, max(least, p * (len(tested) - rank)))
    return corrected


def _totals(parts: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    return np.stack([np.bincount(clusters, column) for column in parts.T], axis=1)


def _ratio(totals: np.ndarray) -> float:
    above, below = totals.sum(0)
    return float(above / below) if below else math.nan


def _without_each(totals: np.ndarray) -> np.ndarray:
    rest = totals.sum(0) - totals
    return rest[:, 0] / rest[:, 1]


def _standard_error(left_out: np.ndarray, value: float) -> float:
    error = math.sqrt((len(left_out) - 1) * left_out.var())
    return error if error > _ROUNDING * abs(value) else 0.0


def _critical(clusters: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(clusters - 1, 0.975))
