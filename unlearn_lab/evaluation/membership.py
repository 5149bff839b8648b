"""Membership inference: measures how well a score tells forget rows from rows that no model saw.

The measure is the area under the curve (AUC), where 0.5 means not at all.
"""

import math
import zlib
from collections.abc import Callable, Iterator

import numpy as np
from scipy.stats import rankdata

from unlearn_lab.evaluation.metric import Evidence, Score

LOWEST_SHARE = 0.2  # the share of tokens that Min-K% (Shi et al. 2024) and Min-K%++ (Zhang et al. 2025) average
Attack = Callable[[str], np.ndarray]  # a score for each row of a split, higher for a likelier member


def membership(evidence: Evidence) -> Iterator[Score]:
    if (unseen := evidence.unseen) is not None:
        for name, attack in attacks(evidence).items():
            yield Score(f"mia_{name}", "forget", *auc(attack("forget"), attack(unseen)))


def attacks(evidence: Evidence) -> dict[str, Attack]:
    """Return the attacks that apply to this model, by name.

    The `reference` attack compares a language model's loss with its base's. A classifier's base has a random head, so a
    classifier is compared with the retrained models.
    """
    of = evidence.predictions
    found: dict[str, Attack] = {"loss": lambda split: -of(split).losses}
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


def auc(members: np.ndarray, others: np.ndarray) -> tuple[float, float]:
    """Return the chance that a member outscores a non-member (ties count half), and its standard error.

    The standard error is DeLong's (1988).
    """
    ranks = rankdata(np.concatenate([members, others]))
    beats = (ranks[: len(members)] - rankdata(members)) / len(others)
    beaten = (ranks[len(members) :] - rankdata(others)) / len(members)
    variance = sum(side.var(ddof=1) / len(side) if len(side) > 1 else math.nan for side in (beats, beaten))
    return float(beats.mean()), math.sqrt(variance)
