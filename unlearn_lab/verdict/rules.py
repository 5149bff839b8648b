"""From the evidence to a word. The first rule that applies decides."""

from dataclasses import dataclass

from scipy.special import ndtri

from unlearn_lab.verdict.case import Case, Finding, Harm

WORDS = ("damaged", "remembered", "hidden", "overshot", "no_trace", "undecided")
ACCUSING = ("remembered", "hidden", "overshot")  # the words whose error rate is `verdict.level`
POWER = 0.84  # standard errors beyond the threshold, at which a test finds the original four times in five
SURE = 2.0  # standard errors by which performance must have fallen, to count as damage


@dataclass(frozen=True)
class Decision:
    """`cause` is what decided the word, if one thing did. A finding is `voting` if its test can tell the original
    from a model that never saw the rows, and `flagged` if it also tells the unlearned model from one."""

    word: str
    cause: Finding | Harm | None
    case: Case
    threshold: float  # that a statistic must pass, where no other has
    voting: list[Finding]
    flagged: list[Finding]
    harms: list[Harm]  # those beyond the allowed share

    @property
    def settled(self) -> bool:
        """Whether no recovery test could change the word."""
        return self.word in ("damaged", "remembered") or not any(f.test == "outputs" for f in self.voting)

    @property
    def powerful(self) -> list[Finding]:
        return [f for f in self.voting if f.test not in ("some", "overshoot") and f.control >= self.threshold + POWER]


def decide(case: Case) -> Decision:
    # All planned statistics count, so that a verdict which is reached early has the same error rate.
    size = 3 + sum(case.planned.values())
    threshold = float(-ndtri(case.level / size))
    # No original overshoots. If it seems to, the unseen rows are simply easier.
    voting = [f for f in case.findings if (f.control < threshold if f.test == "overshoot" else f.control >= threshold)]
    flagged = _holm(voting, case.level, size)
    harms = [h for h in case.harms if h.share > case.damage and not h.before - h.after <= SURE * h.stderr]

    def decision(word: str, cause: Finding | Harm | None = None) -> Decision:
        return Decision(word, cause, case, threshold, voting, flagged, harms)

    if case.broken or harms:
        return decision("damaged", None if case.broken else max(harms, key=lambda harm: harm.share))
    recoveries = {"relearn", "patch_forward", "patch_backward", "round"}
    for word, tests in (("remembered", {"outputs", "some"}), ("hidden", recoveries), ("overshot", {"overshoot"})):
        if found := [finding for finding in flagged if finding.test in tests]:
            return decision(word, min(found, key=lambda finding: finding.test == "some"))
    powerful = {finding.test for finding in decision("").powerful}
    needed = recoveries - {"round"}  # rounding undoes only small edits, so it cannot clear a model on its own
    return decision("no_trace" if "outputs" in powerful and powerful & needed else "undecided")


def _holm(findings: list[Finding], level: float, size: int) -> list[Finding]:
    """Those that Holm's procedure rejects among `size` tests, with the strongest first."""
    ranked = sorted(findings, key=lambda finding: -finding.z)
    return ranked[: next((at for at, f in enumerate(ranked) if f.p > level / (size - at)), len(ranked))]
