"""The summaries that "The Geometry of Forgetting" makes of Local Learning Coefficient (LLC) profiles.

A profile is a sequence of floats, one for each layer, first layer first. It is used as given: no layer is left out.
Where a summary is not defined, it is NaN.
"""

import math
from collections.abc import Iterable

import numpy as np
from scipy import stats

from unlearn_lab.errors import UserError

__all__ = ["inter_layer_sigma", "largest_jump", "log_gsi", "rank_stability", "sensitivity"]


def inter_layer_sigma(profile: Iterable[float]) -> float:
    """Return the profile's sigma: its population standard deviation across layers."""
    return float(_array(profile).std())


def rank_stability(profile_a: Iterable[float], profile_b: Iterable[float]) -> float:
    """Return Spearman's rank correlation of two profiles."""
    a, b = _matching(profile_a, profile_b)
    return float(stats.spearmanr(a, b).statistic) if np.ptp(a) > 0 and np.ptp(b) > 0 else math.nan


def log_gsi(*, retain_before: float, retain_after: float, forget_before: float, forget_after: float) -> float:
    """Compare how unlearning changed the sigma (`inter_layer_sigma`) on retain rows and on forget rows.

    The arguments are four sigmas, and the result is `ln(retain_after/retain_before) - ln(forget_after/forget_before)`.
    """
    if not all(sigma > 0 for sigma in (retain_before, retain_after, forget_before, forget_after)):
        return math.nan
    return math.log(retain_after / retain_before) - math.log(forget_after / forget_before)


def sensitivity(llc: Iterable[float], loss: Iterable[float]) -> float:
    """Divide the mean absolute step of the LLC curve by that of the loss curve, each min-max-normalised."""
    curves = _matching(llc, loss)
    if not all(np.ptp(curve) > 0 for curve in curves):
        return math.nan
    of_llc, of_loss = (np.abs(np.diff(curve)).mean() / np.ptp(curve) for curve in curves)
    return float(of_llc / of_loss)


def largest_jump(profile: Iterable[float]) -> int | None:
    """Find the layer i, counted from one, with the largest positive `llc[i+1] - llc[i]` (the paper's Algorithm 1).

    The result is None if the profile never rises.
    """
    values = _array(profile)
    if not np.isfinite(values).all():
        raise UserError("The profile has a layer with no estimate, so its largest jump is unknown.")
    steps = np.diff(values)
    return int(steps.argmax()) + 1 if (steps > 0).any() else None


def _array(profile: Iterable[float]) -> np.ndarray:
    message = "A profile is a non-empty sequence of floats, such as the `value` column of layer_profile's table."
    try:
        values = np.array([float(value) for value in profile])
    except (TypeError, ValueError):
        raise UserError(message) from None
    if len(values) == 0:
        raise UserError(message)
    return values


def _matching(first: Iterable[float], second: Iterable[float]) -> tuple[np.ndarray, np.ndarray]:
    a, b = _array(first), _array(second)
    if len(a) != len(b):
        raise UserError(f"The two sequences differ in length: {len(a)} and {len(b)}.")
    return a, b
