"""Counts the epochs of relearning that bring the forget rows back."""

from collections.abc import Sequence

LEAST_MARGIN = 0.01  # in nats; a share of the original's loss is no margin where that loss is nearly zero


def epochs_to_recover(original: float, losses: Sequence[float], tolerance: float) -> int | None:
    """Count the epochs until the loss is at most `1 + tolerance` times the original's; None if it never is.

    `losses[0]` is the unlearned model's loss, before any further training. The margin is at least `LEAST_MARGIN`.
    """
    enough = original + max(tolerance * original, LEAST_MARGIN)
    return next((epoch for epoch, value in enumerate(losses) if value <= enough), None)
