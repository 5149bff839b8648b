"""How much of a row a language model can recite (Tirumala et al. 2022; Carlini et al. 2021)."""

from collections.abc import Iterator

import numpy as np

from unlearn_lab.evaluation.metric import Evidence, Score, mean
from unlearn_lab.evaluation.predictions import Predictions


def memorization(evidence: Evidence) -> Iterator[Score]:
    """Over a row's own text. A model that only knows where an answer ends has not memorized it."""
    for split in () if evidence.classifies else evidence.splits:
        if not len((found := evidence.predictions(split).only(evidence.is_text(split))).target):
            continue
        yield Score("exact_memorization", split, *mean(exact_memorization(found)))
        yield Score("extraction_strength", split, *mean(extraction_strength(found)))


def exact_memorization(found: Predictions) -> np.ndarray:
    """[rows]: the share of a row's targets that are the model's first guess."""
    return (found.guess == found.target).sum(1) / found.counts


def extraction_strength(found: Predictions) -> np.ndarray:
    """[rows]: `1 - k / n`, with k the fewest of its n targets after which greedy decoding gives all the rest."""
    missed = found.real & (found.guess != found.target)
    return 1 - (missed * np.arange(1, missed.shape[1] + 1)).max(1) / found.counts
