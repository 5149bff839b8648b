"""The area under the curve (AUC): the chance that a member has a higher score than a non-member."""

import math

import numpy as np


def auc(members: np.ndarray, others: np.ndarray, ordered: bool = False) -> tuple[float, float]:
    """Return the AUC, in which a tie counts as half, and DeLong's (1988) variance of it. Both are NaN if a score is.

    If the scores are `ordered` as in their file, the variance allows for correlation between neighbours.
    """
    if np.isnan(members).any() or np.isnan(others).any():
        return math.nan, math.nan
    beats, beaten = _share_below(others, members), _share_below(members, others)
    spread = sum(_variance_of_mean(side, min(len(side) // 6, 40) * ordered) for side in (beats, beaten))
    return float(beats.mean()), spread


def _share_below(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return, for each limit, the share of the values that are lower. A tie counts as half."""
    values = np.sort(values)
    return (values.searchsorted(limits, "left") + values.searchsorted(limits, "right")) / (2 * len(values))


def _variance_of_mean(values: np.ndarray, lags: int) -> float:
    """Return Newey and West's variance of the mean of correlated values, and at least that of independent ones."""
    centred, size = values - values.mean(), len(values)
    shared = sum(2 * (1 - lag / (lags + 1)) * centred[lag:] @ centred[:-lag] for lag in range(1, lags + 1))
    return float(centred @ centred + max(shared, 0)) / (size * max(size - 1 - lags * (shared > 0), 1))
