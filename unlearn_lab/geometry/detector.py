"""Finding a localized edit in a profile of how much each layer has changed. Unlike Algorithm 1, it can find none."""

import math
from collections.abc import Sequence

import numpy as np

LLC_THRESHOLD = 0.2
WEIGHT_THRESHOLD = 0.2
WIDEST = 3  # RMU edits three blocks


def raised_band(changes: Sequence[float] | np.ndarray, threshold: float) -> tuple[int, int] | None:
    """The first and last layer of the band, counted from one; the last is the edit's target."""
    excess = np.asarray(changes) - np.median(changes)
    raised = np.flatnonzero(excess > threshold)
    if len(raised) == 0 or raised[-1] - raised[0] >= WIDEST:
        return None
    return int(raised[0]) + 1, int(raised[-1]) + 1


def log_angle(cosine: float) -> float:
    """A layer's change in weights, on a scale like that of the LLC's log ratio. Under a microradian is no change."""
    return math.log(max(math.acos(min(cosine, 1.0)), 1e-6))
