"""Finds a localized edit in a profile of how much each layer has changed.

Unlike Algorithm 1 of "The Geometry of Forgetting" (`signatures.largest_jump`), it can answer that there is no edit.
"""

from collections.abc import Sequence

import numpy as np

# The thresholds are in natural logs. They are tuned on seeds 0 and 1 of `experiment=detectors`, and scored on others.
RAISED = 0.28  # there is an edit only if some layer is this far above the median
DROP = 0.2  # a raised layer that is this far above every later layer can be the edit's target
NOISIEST = 0.12  # a profile with a larger median standard error gives no answer
FEWEST_LAYERS = 4
NO_MOVE = 1e-9  # a difference in weights that counts as none


def raised_band(changes: Sequence[float]) -> tuple[int, int] | None:
    """Return the first and last layer of the raised band, counted from one, or None. The last is the edit's target."""
    excess = np.asarray(changes) - np.median(changes)
    if not excess.max() > RAISED:
        return None
    edges = [layer for layer in range(len(excess) - 1) if excess[layer] - excess[layer + 1 :].max() > DROP]
    first = target = max([int(excess.argmax()), *(layer for layer in edges if excess[layer] > 0)])
    while first > 0 and excess[first - 1] > RAISED / 2:
        first -= 1
    return first + 1, target + 1


def moved_band(distances: Sequence[float]) -> tuple[int, int] | None:
    """Find the band among the logs of the layers' distances in weights. Any layer that has not moved settles it."""
    moved = np.flatnonzero(np.asarray(distances) > np.log(NO_MOVE))
    return (int(moved[0]) + 1, int(moved[-1]) + 1) if 0 < len(moved) < len(distances) else raised_band(distances)
