"""Tests whether forgetting lasts: under rounding of the weights (Zhang et al. 2025), and under more training."""

from collections.abc import Iterator, Sequence

from unlearn_lab.evaluation.metric import Evidence, Score
from unlearn_lab.evaluation.scores import loss

LEAST_MARGIN = 0.01  # in nats; a share of the original's loss is no margin where that loss is nearly zero


def rounding(evidence: Evidence) -> Iterator[Score]:
    """Yield the losses after rounding the weights to 8 and 4 bits. The retain loss shows how much is mere damage."""
    if evidence.last and evidence.phase in ("finetune", "retrain", "unlearn"):
        for bits in (8, 4):
            for split in ("forget", "retain"):
                yield Score(f"loss_{bits}bit", split, *loss(evidence.predictions(split, bits)))


def epochs_to_recover(original: float, losses: Sequence[float], tolerance: float) -> int | None:
    """Count the epochs until the loss is at most `1 + tolerance` times the original's; None if it never is.

    `losses[0]` is the unlearned model's loss, before any further training. The margin is at least `LEAST_MARGIN`.
    """
    enough = original + max(tolerance * original, LEAST_MARGIN)
    return next((epoch for epoch, value in enumerate(losses) if value <= enough), None)
