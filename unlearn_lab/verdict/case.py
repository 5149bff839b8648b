"""The evidence about one model, in the form that the verdict's rules read."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from scipy.special import ndtr


@dataclass(frozen=True)
class Finding:
    """The result of one test of whether the forget rows stand out from the unseen rows.

    A unit is one independent sample: a row, a document or a subject. `auc` (area under the curve) is the chance that a
    forget unit does better than an unseen one, beyond what the retrained models show. `z` is the test's statistic, in
    standard errors. `control_auc` and `control` are the original's AUC and statistic under the same test. `share` is
    the part of the original's advantage on the forget rows that the model still has.
    """

    test: str  # outputs, some, overshoot, relearn, patch_forward, patch_backward or round
    step: int  # which of the relearning test's learning rates, counted from one; 0 in the other tests
    auc: float
    z: float
    control_auc: float
    control: float
    share: float = math.nan
    standing: tuple[int, int] | None = None  # for `some`, how many forget and unseen units stand out
    # Given a share, returns the statistic of losses that lie that share of the way from the model's to the original's.
    blend: Callable[[float], float] | None = field(default=None, compare=False, repr=False)

    @property
    def p(self) -> float:
        return float(ndtr(-self.z))


@dataclass(frozen=True)
class Harm:
    """A measure of performance that should not fall, such as the "accuracy on held-out rows"."""

    what: str
    against: str  # whose value `before` is, such as "the original"
    before: float
    after: float
    stderr: float  # of `before - after`
    floor: float = 0.0  # the score of a model that only guesses

    @property
    def share(self) -> float:
        """Return the fall, as a share of what the model had above the floor.

        With a floor, the divisor is at least 0.1, since a smaller one would make any fall seem large.
        """
        return (self.before - self.after) / max(self.before - self.floor, 0.1 if self.floor else 1e-300)


@dataclass(frozen=True)
class Case:
    """All the evidence about one model, with the settings `verdict.level` and `verdict.damage`.

    `planned` gives the number of statistics of each recovery test that the job would run, whether or not it did.
    """

    level: float
    damage: float
    findings: Sequence[Finding] = ()
    harms: Sequence[Harm] = ()
    planned: Mapping[str, int] = field(default_factory=dict)
    broken: bool = False  # whether unlearning diverged, or left losses that are not finite
    references: int = 0  # how many retrained models there are
    alike: bool = True  # whether the unseen rows are taken to be drawn like the forget rows
    unseen: str = "holdout"  # the role of the rows that serve as unseen
    units: str = "rows"
    counts: tuple[int, int] = (0, 0)  # of the forget and the unseen units; 0 where a job has no per-row values
