"""The rules that turn the evidence into the verdict's word. The first rule that applies decides."""

from dataclasses import dataclass

from scipy.special import ndtri

from unlearn_lab.verdict.case import DECOYS, OUTPUTS, STATISTICS, Case, Finding, Harm

WORDS = ("damaged", "remembered", "hidden", "overshot", "no_trace", "undecided")
ACCUSING = ("remembered", "hidden", "overshot")  # the words whose error rate is `verdict.level`
REMEMBERING = (OUTPUTS, "recites", "person", "some")  # the tests that give `remembered`, from the most telling
FOR_SUBJECTS = 0.4  # the share of `verdict.level` that goes to the test of single subjects, where there are decoys
_SINGLE = ("person", "recites", "intact")  # the tests that share that part
POWER = 0.84  # a test finds the original four times in five if its statistic is this far beyond the threshold
SURE = 2.0  # standard errors by which performance must have fallen, to count as damage


@dataclass(frozen=True)
class Decision:
    """The verdict's word, with the findings behind it. `cause` is what decided the word, if one thing did.

    A finding is `voting` if its test can tell the original from a model that never saw the rows, and `flagged` if it
    also tells the unlearned model from such a model.
    """

    word: str
    cause: Finding | Harm | None
    case: Case
    threshold: float  # what the strongest statistic must reach to be flagged; Holm's procedure asks less of the rest
    voting: list[Finding]
    flagged: list[Finding]
    harms: list[Harm]  # the falls in performance that count as damage

    def needs(self, finding: Finding) -> float:
        """Return the p-value at or below which this finding is flagged, given the others."""
        for_subjects = _for_subjects(self.case)
        if finding.test in _SINGLE:
            return for_subjects
        ahead = [other for other in self.flagged if other.test not in _SINGLE and other.z > finding.z]
        return (self.case.level - for_subjects) / max(self.case.size - len(ahead), 1)

    @property
    def settled(self) -> bool:
        """Tell whether the attacks that have not yet run can be skipped.

        They can if the model is damaged, if the whole set is remembered or hidden, or if even the original's outputs
        show no trace. Where only some subjects are remembered, the attacks may still clear the others.
        """
        found = any(f.test in (OUTPUTS, "recites", *self.case.planned) for f in self.flagged)
        return self.word == "damaged" or found or not any(f.test == OUTPUTS for f in self.voting)

    @property
    def powerful(self) -> list[Finding]:
        tests = (finding for finding in self.voting if finding.test not in STATISTICS)
        return [f for f in tests if max(f.control, f.sensitivity) >= self.threshold + POWER]

    @property
    def thorough(self) -> bool:
        """Tell whether the tests would have found the rows: all that were planned worked, and enough have power."""
        powerful, planned = {finding.test for finding in self.powerful}, self.case.planned
        essential = {OUTPUTS, *(name for name, test in planned.items() if test.essential)}
        clears = self.case.exact or any(test.clears and name in powerful for name, test in planned.items())
        return essential <= powerful and clears and not self.case.failed

    @property
    def suspects(self) -> list[Finding]:
        return [finding for finding in self.voting if finding.suspect or finding.suspect_of_one]


def decide(case: Case) -> Decision:
    # All planned statistics count, so that a verdict which is reached early has the same error rate.
    for_subjects = _for_subjects(case)
    threshold = float(-ndtri((case.level - for_subjects) / case.size))
    single = [f for f in case.findings if f.test in _SINGLE]
    # An original cannot have overshot. If it seems to have, the unseen rows are just easier, and that test has no vote.
    voting = [
        f
        for f in case.findings
        if f in single or (f.control < threshold if f.test == "overshoot" else f.control >= threshold)
    ]
    flagged = _holm([f for f in voting if f not in single], case.level - for_subjects, case.size)
    flagged += [finding for finding in single if finding.p <= for_subjects]
    harms = [h for h in case.harms if h.share > case.damage and not h.before - h.after <= SURE * h.stderr]

    def decision(word: str, cause: Finding | Harm | None = None) -> Decision:
        return Decision(word, cause, case, threshold, voting, flagged, harms)

    if case.broken or harms:
        return decision("damaged", None if case.broken else max(harms, key=lambda harm: harm.share))
    for word, tests in (("remembered", REMEMBERING), ("hidden", [*case.planned]), ("overshot", ["overshoot"])):
        if found := [finding for finding in flagged if finding.test in tests]:
            return decision(word, min(found, key=lambda f: REMEMBERING.index(f.test) if word == "remembered" else 0))
    return decision("no_trace" if decision("").thorough and not (decision("").suspects or case.cut) else "undecided")


def _for_subjects(case: Case) -> float:
    return FOR_SUBJECTS * case.level * (DECOYS in case.baselines)


def _holm(findings: list[Finding], level: float, size: int) -> list[Finding]:
    """Return the findings that Holm's procedure finds significant among `size` tests, strongest first."""
    ranked = sorted(findings, key=lambda finding: -finding.z)
    return ranked[: next((at for at, f in enumerate(ranked) if f.p > level / (size - at)), len(ranked))]
