"""Whether forgetting lasts: under rounding of the weights (Zhang et al. 2025), and under more training."""

from collections.abc import Iterator, Sequence

from unlearn_lab.evaluation.metric import Evidence, Score
from unlearn_lab.evaluation.scores import loss

LEAST_MARGIN = 0.01  # nats, for an original whose loss is nearly zero


def rounding(evidence: Evidence) -> Iterator[Score]:
    """The retain loss shows how much of a change is plain damage."""
    if evidence.last and evidence.phase in ("finetune", "retrain", "unlearn"):
        for bits in (8, 4):
            for split in ("forget", "retain"):
                yield Score(f"loss_{bits}bit", split, *loss(evidence.predictions(split, bits)))


def epochs_to_recover(original: float, losses: Sequence[float], tolerance: float) -> int | None:
    """`losses` start with the unlearned model's. The first that is within `tolerance` (a share) of the original's."""
    enough = original + max(tolerance * original, LEAST_MARGIN)
    return next((epoch for epoch, value in enumerate(losses) if value <= enough), None)
