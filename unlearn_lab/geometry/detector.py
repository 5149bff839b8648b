"""Finding a localized edit in a profile of how much each layer has changed. Unlike Algorithm 1, it can find none."""

from collections.abc import Sequence

import numpy as np

# In natural logs. They were fixed on seeds 0 and 1 of `experiment=detectors`, and are scored on others.
RAISED = 0.28  # some layer above the median, for there to be an edit
DROP = 0.2  # the target above every later layer
NOISIEST = 0.12  # a profile whose typical standard error is larger cannot tell
FEWEST_LAYERS = 4
NO_MOVE = 1e-9  # a difference in weights that counts as none


def raised_band(changes: Sequence[float]) -> tuple[int, int] | None:
    """The first and last layer of the band, counted from one; the last is the edit's target."""
    excess = np.asarray(changes) - np.median(changes)
    if not excess.max() > RAISED:
        return None
    edges = [layer for layer in range(len(excess) - 1) if excess[layer] - excess[layer + 1 :].max() > DROP]
    first = target = max([int(excess.argmax()), *(layer for layer in edges if excess[layer] > 0)])
    while first > 0 and excess[first - 1] > RAISED / 2:
        first -= 1
    return first + 1, target + 1
