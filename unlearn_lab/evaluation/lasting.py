"""Tests whether forgetting lasts when the weights are rounded (Zhang et al. 2025)."""

from collections.abc import Iterator

from unlearn_lab.evaluation.metric import Evidence, Score
from unlearn_lab.evaluation.scores import loss

DIGEST = "26871032ac882fea"


def rounding(evidence: Evidence) -> Iterator[Score]:
    """Yield the losses after rounding the weights to 8 and 4 bits. The retain loss shows how much is mere damage."""
    if evidence.last and evidence.phase in ("finetune", "retrain", "unlearn"):
        for bits in (8, 4):
            for split in (split for split in ("forget", "retain") if split in evidence.splits):
                yield Score(f"loss_{bits}bit", split, *loss(evidence.predictions(split, bits)))
