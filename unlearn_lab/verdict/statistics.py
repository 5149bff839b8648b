"""The statistical tests of whether the forget units (rows, documents or subjects) do better than the unseen ones.

Each array holds a loss for each forget unit, and then one for each unseen unit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri
from scipy.stats import hypergeom

from unlearn_lab.auc import auc
from unlearn_lab.verdict.case import UNSEEN, Evidence, Finding


@dataclass(frozen=True, eq=False)
class Contrast:
    """One test's losses under the unlearned model, the original and any retrained models.

    If the arrays hold only forget units, the test is Wilcoxon's signed-rank test: the differences from the retrained
    models are compared with their own negatives.
    """

    model: np.ndarray
    original: np.ndarray
    retrained: Sequence[np.ndarray]
    count: int  # of the forget units
    ordered: bool

    def finding(self, test: str, step: int, margin: float) -> Finding:
        """Test whether the forget units do better than the null hypothesis allows, or worse if `margin` is negative.

        The null is a model that keeps the share `margin` of the original's advantage over the retrained models, plus
        the share by which those models differ from each other.
        """
        sign, centre = math.copysign(1, margin), np.mean(self.retrained, 0) if self.retrained else 0 * self.original
        own, theirs = (self._advantage(losses - centre) for losses in (self.model, self.original))
        share = min(abs(margin) + (self._spread(centre) / theirs if theirs > 0 else 0), 1) * bool(self.retrained)
        null = centre + sign * share * (self.original - centre)

        def z(losses: np.ndarray) -> float:
            value, variance = self._auc(losses - null)
            return sign * (value - 0.5) / math.sqrt(variance)

        return Finding(
            test,
            step,
            self._auc(self.model - centre)[0],
            z(self.model),
            self._auc(self.original - centre)[0],
            z(self.original),
            own / theirs if theirs > 0 else math.nan,
            blend=lambda share: z(self.model + share * (self.original - self.model)),
        )

    def some(self) -> Finding:
        """Test whether some forget units are intact, which an AUC hardly notices if the others are forgotten.

        A unit stands out if it does better than the median unit by half of the original's median advantage. Fisher's
        exact test compares how many forget units and how many unseen units stand out.
        """
        centre = np.mean(self.retrained, 0) if self.retrained else 0.0
        forget, unseen = map(np.median, np.split(self.original - centre, [self.count]))

        def tested(losses: np.ndarray, usual: float) -> tuple[float, tuple[int, int]]:
            stands = (losses - centre < usual - (unseen - forget) / 2) & (unseen > forget)
            own, total = int(stands[: self.count].sum()), int(stands.sum())
            p = np.clip(hypergeom.sf(own - 1, len(stands), total, self.count), 1e-300, 1 - 1e-9)
            return float(-ndtri(p)), (own, total - own)

        (z, standing), (control, _) = tested(self.model, np.median(self.model - centre)), tested(self.original, unseen)
        return Finding("some", 0, math.nan, z, math.nan, control, standing=standing)

    def subjects(self, test: str, step: int, units: pd.Index, alike: bool) -> Evidence:
        """Give each forget unit its conformal p: the share of the unseen units that do as well, itself included.

        Without unseen units that are `alike`, the negatives of the forget units' own gaps stand in for them.
        """
        centre, found = np.mean(self.retrained, 0) if self.retrained else 0.0, []
        for losses in (self.model, self.original):
            forget, unseen = np.split(losses - centre, [self.count])
            null = np.sort(unseen if alike else -forget)
            usual = np.median(null) if alike else 0.0
            found.append(((1 + null.searchsorted(forget, "right")) / (1 + len(null)), usual - forget))
        (p, lead), (control, theirs) = found
        stands = lead >= np.maximum(theirs, max(np.median(theirs), 0)) / 2
        table = {
            "p": p,
            "control": control,
            "stands": stands,
            "shows": stands,
            "first": p <= min(1 / (1 + len(null)), 0.1),
        }
        return Evidence(test, step, UNSEEN, pd.DataFrame(table, units))

    def _auc(self, gaps: np.ndarray) -> tuple[float, float]:
        """Return the chance that a forget unit has the lower loss, and its variance.

        That is the larger of DeLong's, which holds if the two kinds differ in spread, and Mann and Whitney's.
        """
        forget, unseen = np.split(gaps, [self.count])
        others = unseen if len(unseen) else -forget
        value, variance = auc(-forget, -others, self.ordered)
        least = (len(forget) + len(others) + 1) / (12 * len(forget) * len(others))
        return value, max(variance, least) * (1 if len(unseen) else 2)

    def _advantage(self, gaps: np.ndarray) -> float:
        forget, unseen = np.split(gaps, [self.count])
        return float((unseen.mean() if len(unseen) else 0) - forget.mean())

    def _spread(self, centre: np.ndarray) -> float:
        """Return the standard deviation of the retrained models' advantages, less what the units' noise explains."""
        if len(self.retrained) < 2:
            return 0.0
        gaps = [own - centre for own in self.retrained]
        noise = sum(side.var() / len(side) for gap in gaps for side in np.split(gap, [self.count]) if len(side))
        return math.sqrt(max(sum(self._advantage(gap) ** 2 for gap in gaps) - noise, 0) / (len(gaps) - 1))
