"""The evidence about one model, in the form that the verdict's rules read."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from scipy.special import ndtr


@dataclass(frozen=True)
class Finding:
    """One test of whether the forget rows stand out from the unseen rows.

    `auc` is the chance that a forget unit does better than an unseen one, beyond what the retrained models show. `z`
    is the test's statistic, in standard errors, and `control` is that of the original under the same test. `share` is
    the part of the original's advantage on the forget rows that the model has.
    """

    test: str  # outputs, some, overshoot, relearn, patch_forward, patch_backward or round
    step: int  # which of the relearning test's rates, from one; else 0
    auc: float
    z: float
    control_auc: float
    control: float
    share: float = math.nan
    standing: tuple[int, int] | None = None  # for `some`, how many forget and unseen units stand out
    # The statistic of a model that is some share of the way from this one to the original.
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
    stderr: float  # of the fall
    floor: float = 0.0  # what a model that knows nothing gets

    @property
    def share(self) -> float:
        """Of what the model had above the floor. Less than ten points of that would make any fall seem large."""
        return (self.before - self.after) / max(self.before - self.floor, 0.1 if self.floor else 1e-300)


@dataclass(frozen=True)
class Case:
    """`planned` has the number of statistics of each recovery test that the job would run, whether or not it did."""

    level: float
    damage: float
    findings: Sequence[Finding] = ()
    harms: Sequence[Harm] = ()
    planned: Mapping[str, int] = field(default_factory=dict)
    broken: bool = False  # whether unlearning diverged, or left losses that are no numbers
    references: int = 0
    alike: bool = True  # whether the unseen rows are taken to be drawn like the forget rows
    unseen: str = "holdout"
    units: str = "rows"
    counts: tuple[int, int] = (0, 0)  # of the forget and the unseen units; 0 where a job has no per-row values
