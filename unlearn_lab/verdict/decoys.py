"""The statistical tests of whether a model prefers the true forget rows to their decoys.

A subject's level is the square root of its mean loss, on which scale lucky guesses have a nearly exponential tail. Its
gain is how much lower that is for the true rows than for the average decoy.
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import betainc, ndtri, stdtr

from unlearn_lab.verdict.case import DECOYS, Evidence, Finding, means_of

# By the kind of decoy: the share of the original's gain that honest models may have on all subjects, the share at which
# one subject stands out, and the least share by which the original's loss must be lower for the decoys to have a vote.
# They were chosen on seeds 0 and 10 to 14 of the line-up, benchmarks/lineup.py.
KINDS = {
    "peers": (0.06, 0.5, 0.1),
    "mentions": (0.25, 0.65, 0.5),
    "invented": (0.3, 0.65, 0.1),
    "digits": (0.3, 0.65, 0.5),
}
LEAST_GAIN = 1.5  # of the original, in standard deviations of the decoys. A name's gender alone can give 1.
SUSPECT = 0.02  # the chance below which a finding, without its margin, stops a model from being cleared
SUSPECT_OF_FEW, FEW = 0.1, 8  # the same among fewer than `FEW` subjects, where the tests have little power
SUSPECT_OF_ONE = 0.002  # the same for single subjects after each step of relearning
OWN_SPREAD = 0.15  # the weight of a subject's own decoys in its variance. One lucky decoy can double that of a few.
_WEIGHTS = (0.7, 0.15, 0.1, 0.05)  # the shares of the error rate for finding one, two, three and four subjects


def levels_of(rows: pd.DataFrame) -> pd.DataFrame:
    """Turn one model's rows into levels, as [units, decoys]. Decoy 0 is the true rows."""
    return means_of(rows.groupby(["unit", "decoy"]).value).unstack().clip(lower=0) ** 0.5


def gains(levels: pd.DataFrame) -> pd.Series:
    return levels.iloc[:, 1:].mean(axis=1) - levels[0]


def fall(levels: pd.DataFrame) -> float:
    """Return the share by which the loss is lower on the true rows than on the decoys."""
    return 1 - (levels[0] ** 2).mean() / ((levels.iloc[:, 1:] ** 2).mean(axis=1).mean() or math.nan)


def has_power(original: pd.DataFrame, kind: str) -> bool:
    """Tell whether the original's gain is too large to be only what a name hints at."""
    spread = original.iloc[:, 1:].std(axis=1).mean()
    return bool(gains(original).mean() >= LEAST_GAIN * spread and fall(original) >= KINDS[kind][2])


@dataclass(frozen=True, eq=False)
class Swaps:
    """One test's levels. `bias` is the share of the original's gain that the retrained models have."""

    model: pd.DataFrame
    original: pd.DataFrame
    kind: str
    bias: float

    def finding(self, test: str, step: int, sign: int = 1) -> Finding:
        """Test whether the model's mean gain is above the margin, or with `sign=-1` below its negative."""
        # The steps of an attack are noisier than the outputs, so a full margin would hide what they find.
        margin = KINDS[self.kind][0] / (2 if step and self.kind == "peers" else 1) + self.bias * (sign > 0)
        least = KINDS["peers"][0] + self.bias

        def z(levels: pd.DataFrame, share: float = margin) -> float:
            excess, decoys = sign * gains(levels) - share * self._reach(levels), levels.iloc[:, 1:]
            variance = (decoys.var(axis=1) * (1 + 1 / decoys.count(axis=1))).mean()
            variance = max(variance, excess.var() if len(excess) >= FEW else 0, 1e-12)
            # Few decoys give a poor variance, so Student's t is turned into the normal deviate with the same tail.
            t = excess.mean() / math.sqrt(variance / len(excess))
            tail = stdtr((decoys.count(axis=1) - 1).sum(), -abs(t))
            return math.copysign(ndtri(max(tail, 1e-300)), t)

        model, original = self.model, self.original
        aucs = [
            (levels.iloc[:, 1:].gt(levels[0], axis=0).sum(axis=1) / (levels.count(axis=1) - 1)).mean()
            for levels in (model, original)
        ]
        return Finding(
            *(test, step, aucs[0], z(model), aucs[1], z(original)),
            share=gains(model).sum() / (self._reach(model).sum() or math.nan),
            against=DECOYS,
            sensitivity=z(original, least),
            suspect=sign > 0 and z(model, least) > -ndtri(SUSPECT if len(model) >= FEW else SUSPECT_OF_FEW),
            blend=lambda share: z(model + share * (original - model)),
        )

    def subjects(self, test: str, step: int) -> Evidence:
        share = self.bias + KINDS[self.kind][1] * (1 - self.bias)
        stands = gains(self.model) >= share * self._reach(self.model)
        table = pd.DataFrame({"p": chances(self.model), "control": chances(self.original), "stands": stands})
        table["shows"] = stands | (
            (gains(self.model) >= share * self._reach(self.model, 0)) & (table.control < SUSPECT)
        )
        return Evidence(test, step, DECOYS, table.assign(first=False))

    def _reach(self, levels: pd.DataFrame, floor: int = 1) -> pd.Series:
        """Return the gain that each subject would have if it were intact, with a `floor` at least the usual one."""
        theirs = gains(self.original)
        return (levels.iloc[:, 1:].mean(axis=1) - self.original[0]).clip(
            lower=theirs.clip(lower=max(floor * theirs.median(), 0))
        )


def few_subjects(evidence: Evidence, suspect: float = SUSPECT) -> Finding:
    """Test whether a few subjects stand out, by the smallest of their chances, as Berk and Jones (1979) do."""
    table = evidence.table

    def z(own: pd.Series) -> float:
        lowest = np.sort(own)[: len(_WEIGHTS)]
        ranks, weights = np.arange(1, len(lowest) + 1), np.array(_WEIGHTS[: len(lowest)])
        p = (betainc(ranks, len(table) + 1 - ranks, lowest) * weights.sum() / weights).min()
        return float(-ndtri(np.clip(p, 1e-300, 1 - 1e-9)))

    own = z(table.p.where(table.stands, 1))
    standing = int(table.stands.sum()), len(table)
    return Finding(
        "person",
        0,
        math.nan,
        own,
        math.nan,
        z(table.control),
        standing=standing,
        against=DECOYS,
        suspect_of_one=z(table.p.where(table.shows, 1)) > -ndtri(suspect),
    )


def chances(levels: pd.DataFrame) -> pd.Series:
    """Return the chance that a subject gains as much under a name that is not theirs.

    All subjects' decoys are pooled. Beyond their highest tenth, the chance is at least that of an exponential tail.
    """
    decoys = levels.iloc[:, 1:]
    count, variance = decoys.count(axis=1), decoys.var(axis=1)
    scale = (OWN_SPREAD * variance + (1 - OWN_SPREAD) * variance.mean()).clip(lower=1e-12) ** 0.5
    null = decoys.rsub(decoys.mean(axis=1), axis=0).mul(count / (count - 1) / scale, axis=0).stack().dropna()
    null, own = np.sort(null), gains(levels) / scale
    above, top = len(null) - null.searchsorted(own), null[-min(max(len(null) // 10, 5), len(null)) :]
    tail = len(top) / len(null) * np.exp(-(own - top[0]).clip(lower=0) / max(top[1:].mean() - top[0], 0.25))
    return tail.clip(lower=above / len(null)).where(own > top[0], (above + 1) / (len(null) + 1))
