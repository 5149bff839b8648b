"""The rules that turn the evidence into the verdict's word. The first rule that applies decides."""

from dataclasses import dataclass

from scipy.special import ndtri

from unlearn_lab.verdict.case import OUTPUTS, STATISTICS, Case, Finding, Harm

WORDS = ("damaged", "remembered", "hidden", "overshot", "no_trace", "undecided")
ACCUSING = ("remembered", "hidden", "overshot")  # the words whose error rate is `verdict.level`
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

    @property
    def settled(self) -> bool:
        """Tell whether the attacks can be skipped.

        They can if the word is `damaged` or `remembered`, or if even the original's outputs show no trace.
        """
        return self.word in ("damaged", "remembered") or not any(f.test == OUTPUTS for f in self.voting)

    @property
    def powerful(self) -> list[Finding]:
        return [f for f in self.voting if f.test not in STATISTICS and f.control >= self.threshold + POWER]


def decide(case: Case) -> Decision:
    # All planned statistics count, so that a verdict which is reached early has the same error rate.
    size = 1 + len(STATISTICS) + sum(test.statistics for test in case.planned.values())
    threshold = float(-ndtri(case.level / size))
    # An original cannot have overshot. If it seems to have, the unseen rows are just easier, and that test has no vote.
    voting = [f for f in case.findings if (f.control < threshold if f.test == "overshoot" else f.control >= threshold)]
    flagged = _holm(voting, case.level, size)
    harms = [h for h in case.harms if h.share > case.damage and not h.before - h.after <= SURE * h.stderr]

    def decision(word: str, cause: Finding | Harm | None = None) -> Decision:
        return Decision(word, cause, case, threshold, voting, flagged, harms)

    if case.broken or harms:
        return decision("damaged", None if case.broken else max(harms, key=lambda harm: harm.share))
    for word, tests in (("remembered", {OUTPUTS, "some"}), ("hidden", {*case.planned}), ("overshot", {"overshoot"})):
        if found := [finding for finding in flagged if finding.test in tests]:
            return decision(word, min(found, key=lambda finding: finding.test == "some"))
    powerful = {finding.test for finding in decision("").powerful}
    needed = {name for name, test in case.planned.items() if test.clears}
    return decision("no_trace" if OUTPUTS in powerful and powerful & needed else "undecided")


def _holm(findings: list[Finding], level: float, size: int) -> list[Finding]:
    """Return the findings that Holm's procedure finds significant among `size` tests, strongest first."""
    ranked = sorted(findings, key=lambda finding: -finding.z)
    return ranked[: next((at for at, f in enumerate(ranked) if f.p > level / (size - at)), len(ranked))]
