"""Membership inference: measures how well a score tells forget rows from rows that no model saw.

The measure is the area under the curve (AUC), where 0.5 means not at all.
"""

import math
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from unlearn_lab.auc import auc
from unlearn_lab.evaluation.metric import Evidence, Score

DIGEST = "1245849c736c1971"
LOWEST_SHARE = 0.2  # the share of tokens that Min-K% (Shi et al. 2024) and Min-K%++ (Zhang et al. 2025) average
Scoring = Callable[[str], np.ndarray]  # a score for each row of a split, higher for a likelier member


def membership(evidence: Evidence) -> Iterator[Score]:
    if (unseen := evidence.unseen) is not None:
        for name, attack in attacks(evidence).items():
            value, variance = auc(members := attack("forget"), others := attack(unseen))
            error = math.sqrt(variance) if min(len(members), len(others)) > 1 else math.nan
            yield Score(f"mia_{name}", "forget", value, error)


def attacks(evidence: Evidence) -> dict[str, Scoring]:
    """Return the attacks that apply to this model, by name.

    The `reference` attack compares a language model's loss with its base's. A classifier's base has a random head, so a
    classifier is compared with the retrained models.
    """
    of = evidence.predictions
    found: dict[str, Scoring] = {"loss": lambda split: -of(split).losses}
    if not evidence.classifies:
        found["zlib"] = lambda split: (
            -of(split).losses / [len(zlib.compress(t.encode())) for t in evidence.texts(split)]
        )
        found["min_k"] = lambda split: mean_of_lowest(of(split).log_prob, of(split).counts)
        found["min_k_plus_plus"] = lambda split: mean_of_lowest(of(split).standardised, of(split).counts)
    if references := evidence.retrained if evidence.classifies else [evidence.base] if evidence.base else []:
        found["reference"] = lambda split: (
            np.mean([r.predictions(split).losses for r in references], 0) - of(split).losses
        )
    return found


def mean_of_lowest(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Average the lowest fifth, and at least one, of each row's first `counts` values. The result is [rows]."""
    taken = np.maximum((counts * LOWEST_SHARE).astype(int), 1)
    return np.array([np.sort(row[:count])[:k].mean() for row, count, k in zip(values, counts, taken, strict=True)])
