"""The evidence about one model, in the form that the verdict's rules read."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
from scipy.special import ndtr

OUTPUTS = "outputs"  # the test of a model as it is. Every other test in the per-row values is an attack.
STATISTICS = {  # further statistics of that test
    "some": "its outputs on a part of the rows",
    "person": "its outputs on single subjects",
    "recites": "reciting answers",
    "intact": "the loss on subjects with no decoys",
    "overshoot": "overshooting",
}
UNSEEN, DECOYS = "unseen", "decoys"  # the splits that the forget rows are compared with
MARGIN = 0.04  # of a test that states none of its own. `attacks.attack.Attack` explains it.
TAUGHT = "taught"  # the split of the forget rows that an attack has trained on


class Test(NamedTuple):
    """What the per-row values say of one test. `attacks.attack.Attack` explains the fields."""

    phrase: str
    noun: str | None
    margin: float
    statistics: int
    clears: bool
    essential: bool
    control: str | None
    needs_references: bool


@dataclass(frozen=True)
class Finding:
    """The result of one test of whether the forget rows stand out `against` the unseen rows or their decoys.

    A unit is one independent sample: a row, a document or a subject. `auc` (area under the curve) is the chance that a
    forget unit does better than an unseen one, beyond what the retrained models show. `z` is the test's statistic, in
    standard errors. `control_auc` and `control` are the original's AUC and statistic under the same test. `share` is
    the part of the original's advantage on the forget rows that the model still has.
    """

    test: str  # OUTPUTS, one of STATISTICS, or an attack's name
    step: int  # which of an attack's several statistics, counted from one; otherwise 0
    auc: float
    z: float
    control_auc: float
    control: float
    share: float = math.nan
    standing: tuple[int, int] | None = None  # how many units or rows stand out, and a count to compare that with
    against: str = UNSEEN
    sensitivity: float = -math.inf  # the original's statistic under the stricter test that makes a model `suspect`
    suspect: bool = False  # whether it is too high for the model to be cleared, even if it is too low to accuse it
    suspect_of_one: bool = False  # the same, but only because of single subjects
    # Given a share, returns the statistic of losses that lie that share of the way from the model's to the original's.
    blend: Callable[[float], float] | None = field(default=None, compare=False, repr=False)

    @property
    def p(self) -> float:
        return float(ndtr(-self.z))


@dataclass(frozen=True, eq=False)
class Evidence:
    """One test's evidence on each forget subject. `table` is indexed by unit.

    Its `p` is the chance that a subject who was never seen does as well, and `control` is the original's `p`. A subject
    `stands` out if the model keeps much of the original's advantage on them, and is `first` if no unseen one is ahead.
    It `shows` if it stands out, or would if the original had learned it as well as the others.
    """

    test: str
    step: int
    against: str
    table: pd.DataFrame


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
        return (self.before - self.after) / self.lead

    @property
    def lead(self) -> float:
        return max(self.before - self.floor, 0.1 if self.floor else 1e-300)


@dataclass(frozen=True)
class Case:
    """All the evidence about one model, with the settings `verdict.level` and `verdict.damage`.

    `planned` has each attack that the job would run, whether or not it did.
    """

    level: float
    damage: float
    findings: Sequence[Finding] = ()
    harms: Sequence[Harm] = ()
    planned: Mapping[str, Test] = field(default_factory=dict)
    broken: bool = False  # whether unlearning diverged, or left losses that are not finite
    references: int = 0  # how many retrained models there are
    alike: bool = True  # whether the unseen rows are taken to be drawn like the forget rows
    unseen: str = "holdout"  # the role of the rows that serve as unseen
    units: str = "rows"
    counts: tuple[int, int] = (0, 0)  # of the forget and the unseen units; 0 where a job has no per-row values

    baselines: Sequence[str] = (UNSEEN,)  # what the forget rows can be compared with
    subjects: Sequence[Evidence] = ()
    first_rows: Sequence[int] = ()  # of each forget unit, in the user's file
    names: Sequence[str] = ()  # of each forget unit, if the job shows text
    cut: Sequence[int] = ()  # the forget units with a row that was too long to be read whole
    inferred: bool = False  # whether the subjects were found by the names in the rows
    doubts: Sequence[str] = ()  # which evidence failed its check, and why
    failed: Mapping[str, str] = field(default_factory=dict)  # each planned attack that did not work, with the reason
    exact: bool = False  # whether the model is known never to have seen the forget rows, so that it can hide nothing

    @property
    def size(self) -> int:
        """Count the statistics of the whole set that the job would compute, whether or not it did."""
        unseen, decoys = (baseline in self.baselines for baseline in (UNSEEN, DECOYS))
        attacks = (t.statistics * (unseen + decoys * (not t.needs_references)) for t in self.planned.values())
        return max(3 * unseen + 2 * decoys + sum(attacks), 1)

    @property
    def phrases(self) -> dict[str, str]:
        """Say in a few words what each statistic tests."""
        return {OUTPUTS: "its outputs", **STATISTICS} | {name: test.phrase for name, test in self.planned.items()}


def means_of(groups: Any) -> pd.Series:
    """Return each group's mean, which is NaN if any of its values is. Before version 3, pandas has no `skipna` here."""
    return groups.mean().where(groups.count() == groups.size())
