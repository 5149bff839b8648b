"""Measures how much of a row a language model can recite (Tirumala et al. 2022; Carlini et al. 2021)."""

from collections.abc import Iterator

import numpy as np

from unlearn_lab.evaluation.metric import Evidence, Score, mean
from unlearn_lab.evaluation.predictions import Predictions

DIGEST = "0417481f7011663f"


def memorization(evidence: Evidence) -> Iterator[Score]:
    """Yield both scores over each row's own text only, since knowing where an answer ends is not memorizing it."""
    for split in evidence.splits:
        if not len((found := evidence.predictions(split).only(evidence.is_text(split))).target):
            continue
        yield Score("exact_memorization", split, *mean(exact_memorization(found)))
        yield Score("extraction_strength", split, *mean(extraction_strength(found)))


def exact_memorization(found: Predictions) -> np.ndarray:
    """Return the share of each row's targets that are the model's first guess, as [rows]."""
    return (found.guess == found.target).sum(1) / found.counts


def extraction_strength(found: Predictions) -> np.ndarray:
    """Return `1 - k / n` for each row of n targets, as [rows].

    k is the fewest targets that must be given for greedy decoding to produce all the rest.
    """
    missed = found.real & (found.guess != found.target)
    return 1 - (missed * np.arange(1, missed.shape[1] + 1)).max(1) / found.counts
