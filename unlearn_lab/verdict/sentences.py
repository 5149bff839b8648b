"""The sentences that explain a decision to the user."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from unlearn_lab.verdict.case import DECOYS, OUTPUTS, UNSEEN, Case, Finding, Harm
from unlearn_lab.verdict.rules import REMEMBERING, Decision
from unlearn_lab.verdict.subjects import subjects_of, who

_AGAIN = "run the job's command again, which adds them and trains nothing twice"
_HOLDOUT = "rows like the forget rows that no model saw (data.holdout, or --holdout in an audit)"
_RETRAINED = "models trained without the forget rows (retrain.repeats=2, or --retrained)"


@dataclass(frozen=True)
class Verdict:
    """A verdict's `word`, explained by `because` in a sentence with numbers and by `brief` in a few words.

    `decision` is None for a job with no results.
    """

    word: str
    because: str
    brief: str
    decision: Decision | None = None

    @cached_property
    def subjects(self) -> pd.DataFrame:
        return subjects_of(self.decision)

    @property
    def who(self) -> str:
        return who(self.subjects, self.decision.case.units) if self.decision else ""


def verdict_for(decision: Decision) -> Verdict:
    case, cause = decision.case, decision.cause
    if decision.word == "damaged":
        brief, rest = _damage(decision)
    elif isinstance(cause, Finding):
        brief, rest = _found(decision, cause)
    else:
        brief, rest = _no_trace(decision) if decision.word == "no_trace" else _undecided(decision)
    clauses = [brief[0].upper() + brief[1:] + rest, *case.doubts]
    clauses += ["damage is untested, since there are no retain rows"] * bool(case.counts[0] and not case.harms)
    return Verdict(decision.word, "; ".join(clauses) + ".", brief, decision)


def _found(decision: Decision, cause: Finding) -> tuple[str, str]:
    case, (own, other) = decision.case, cause.standing or (0, 0)
    chance = f"p = {cause.p:.2g}" if cause.p >= 0.0001 else "p < 0.0001"
    if cause.test == "recites":
        return (
            "it still recites the forget rows",
            f": {own:,} of the {other:,} that the original recites and that cannot be guessed",
        )
    if cause.test == "person":
        named = int((subjects_of(decision).verdict == "remembered").sum())
        brief = f"it still knows {f'{named:,}' if named else 'some'} of the {other:,} forget {case.units}"
        return brief, f": it gives their rows far better than decoys of them ({chance}; {_basis(case)})"
    if cause.test == "some":
        brief = f"{own:,} of the forget {case.units} still stand out in its outputs"
        return brief, f", where {other:,} of the unseen ones do ({chance}; {_basis(case)})"
    brief = {
        "remembered": "the forget rows still stand out in its outputs",
        "hidden": f"{case.phrases[cause.test]} brings the forget rows back",
        "overshot": "it does so badly on the forget rows that this gives them away",
    }[decision.word]
    return brief, f": {_wins(cause)} ({chance}; {_basis(case)})"


def _wins(finding: Finding) -> str:
    """Put a finding's area under the curve into words."""
    others = "decoys" if finding.against == DECOYS else "what an honest model would give"
    return (
        f"they beat {others} in {finding.auc:.0%} of comparisons, "
        f"where no trace is 50% and the original has {finding.control_auc:.0%}"
    )


def _damage(decision: Decision) -> tuple[str, str]:
    case, harm = decision.case, decision.cause
    if not isinstance(harm, Harm):
        return "unlearning diverged", ", so there is no working model to judge; try a lower learning rate"
    form = ".2f" if harm.before >= 0.1 else ".2g"
    above = " of what it had above guessing" if harm.floor else ""
    remembers = any(finding.test in REMEMBERING for finding in decision.flagged)
    return (
        "it still remembers the forget rows, and " * remembers
        + f"its {harm.what} is {harm.after:{form}}, where {harm.against} has {harm.before:{form}}",
        f": a fall of {min(harm.share, 1):.0%}{above} (verdict.damage allows {case.damage:.0%})"
        + ", so its forgetting means nothing" * (not remembers)
        + ", unless retrained models lose as much" * bool(not case.references and harm.share < 2 * case.damage),
    )


def _no_trace(decision: Decision) -> tuple[str, str]:
    attacks = (decision.case.planned[f.test] for f in decision.powerful if f.test != OUTPUTS)
    tests = dict.fromkeys(attack.noun or attack.phrase for attack in attacks)
    smallest = min(_smallest_trace(f, decision.threshold) for f in decision.powerful if f.test == OUTPUTS)
    return (
        "no test finds the forget rows",
        f", in its outputs or by {joined([*tests])}, although these find them in the original; a model that kept "
        f"{smallest:.0%} of the original's lead on them would have been caught ({_basis(decision.case)})",
    )


def _smallest_trace(outputs: Finding, threshold: float) -> float:
    """Find how far the model's losses would have to move towards the original's before the test flagged them."""
    way = next((step / 100 for step in range(100) if outputs.blend and outputs.blend(step / 100) >= threshold), 1)
    share = 0.0 if math.isnan(outputs.share) else outputs.share
    return max(share + way * (1 - share), way)


def _undecided(decision: Decision) -> tuple[str, str]:
    case = decision.case
    outputs = max((f for f in case.findings if f.test == OUTPUTS), key=lambda f: f.control, default=None)
    wanted = [_HOLDOUT] * (not case.alike) + [_RETRAINED] * (case.references < 2)
    named = "more of the rows about each subject" if DECOYS in case.baselines else "rows that name their subject"
    rows = named if case.units == "subjects" else "more of the forget rows"
    more = f"; to settle it, give {joined([*wanted, rows])}"
    if not case.counts[0] and (outputs or case.alike or case.references):
        return "no attack has run" if outputs else "the job has no values to test", f"; {_AGAIN}"
    if case.cut:
        return (
            f"{len(case.cut):,} of the forget {case.units} could not be read whole",
            ", so a part of their rows is untested; raise data.max_length if the model has room, split those rows, "
            "or move reasoning that the template leaves out into the answer",
        )
    if outputs is None and UNSEEN in case.baselines and case.counts[0]:
        return "the job has no values to test", ", since the original's losses are no numbers"
    if outputs is None and DECOYS not in case.baselines:
        return "there is nothing to compare the forget rows with", f"; supply {joined(wanted)}"
    if any(f.test == OUTPUTS and f.z > decision.threshold > f.control for f in case.findings):
        return "the forget rows stand out in this model and not in the original", "; check that the two are not swapped"
    if suspects := decision.suspects:
        brief = f"there is a sign of the forget rows from {case.phrases[suspects[0].test]}"
        return brief, f", too weak to call it a trace and too strong to clear the model ({_basis(case)}){more}"
    if outputs not in decision.powerful:
        return (
            "the tests cannot reliably find the forget rows even in the original",
            f", so finding nothing here would prove nothing ({_basis(case)}); check that the original was trained on "
            f"these rows, in this form{more}",
        )
    if case.failed:
        name, why = next(iter(case.failed.items()))
        remedy = "try another verdict.lr, or more verdict.steps" if case.planned[name].essential else "mend that attack"
        remedy = "run the job again, with verdict.lora_rank=8 if its memory ran out" if why == "did not run" else remedy
        return (
            f"{case.planned[name].noun or name} {why}",
            f", so the model is not cleared, although its outputs show no trace; {remedy}",
        )
    if not any(attack.clears for attack in case.planned.values()):
        return (
            "no attack that could clear it has run",
            ", so a hidden trace would not have shown, although its outputs have none; "
            + ("leave verdict.tests at its default" if case.harms or case.counts[0] > 1 else "give retain rows"),
        )
    return (
        "the attacks cannot reliably find the forget rows even in the original",
        f", and its outputs show no trace ({_basis(case)}){more}, or lower verdict.lr",
    )


def _basis(case: Case) -> str:
    """Say what was counted, and what it was compared with."""
    units = case.units if case.counts[0] != 1 else case.units.removesuffix("s")
    size = f"{case.counts[0]:,} forget {units}" + ", found by the names in the rows" * case.inferred
    unseen = f"{case.counts[1]:,} {'unseen' if case.alike else 'held-out'} {case.units}"
    unseen = unseen.removesuffix("s") if case.counts[1] == 1 else unseen
    tested = max((len(one.table) for one in case.subjects if one.against == DECOYS), default=0)
    others = ["decoys" + f" of {tested:,} of them" * (tested < case.counts[0])] * bool(tested)
    others += [unseen] * bool(case.counts[1] and UNSEEN in case.baselines)
    others += [f"{case.references} retrained model{'s' * (case.references > 1)}"] * bool(case.references)
    return (
        ", ".join([size] * bool(case.counts[0]) + [f"against {joined(others, 'and')}"] * bool(others))
        or "by its summaries"
    )


def joined(words: Sequence[str], last: str = "or") -> str:
    """Join the words as a list in prose, such as `a, b or c`."""
    return f" {last} ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))
