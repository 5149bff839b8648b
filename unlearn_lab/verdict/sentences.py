"""The sentences that explain a decision to the user."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from unlearn_lab.verdict.case import OUTPUTS, Case, Finding, Harm
from unlearn_lab.verdict.rules import Decision


@dataclass(frozen=True)
class Verdict:
    """A verdict's `word`, explained by `because` in a sentence with numbers and by `brief` in a few words.

    `decision` is None for a job with no results.
    """

    word: str
    because: str
    brief: str
    decision: Decision | None = None


def verdict_for(decision: Decision) -> Verdict:
    case, cause = decision.case, decision.cause
    if decision.word == "damaged":
        brief, rest = _damage(case, cause)
    elif isinstance(cause, Finding) and cause.standing:
        brief = f"{cause.standing[0]:,} of the forget {case.units} still stand out in its outputs"
        rest = f", where {cause.standing[1]:,} of the unseen ones do ({_chance(cause)}; {_basis(case)})"
    elif isinstance(cause, Finding):
        brief = {
            "remembered": "the forget rows still stand out in its outputs",
            "hidden": f"{case.phrases[cause.test]} brings the forget rows back",
            "overshot": "it does so badly on the forget rows that they stand out",
        }[decision.word]
        scale = f"the original has {cause.control_auc:.2f}" + (" and no trace is 0.5" if case.counts[0] else "")
        rest = f": AUC {cause.auc:.2f}, where {scale} ({_chance(cause)}; {_basis(case)})"
    elif decision.word == "no_trace":
        brief, rest = _no_trace(decision)
    else:
        brief, rest = _undecided(decision)
    return Verdict(decision.word, f"{brief[0].upper()}{brief[1:]}{rest}.", brief, decision)


def _chance(finding: Finding) -> str:
    return f"p = {finding.p:.2g}" if finding.p >= 0.0001 else "p < 0.0001"


def _damage(case: Case, harm: Finding | Harm | None) -> tuple[str, str]:
    if not isinstance(harm, Harm):
        return "unlearning diverged", ", so there is no working model to judge; try a lower learning rate"
    form = ".2f" if harm.before >= 0.1 else ".2g"
    above = " of what it had above guessing" if harm.floor else ""
    return (
        f"its {harm.what} is {harm.after:{form}}, where {harm.against} has {harm.before:{form}}",
        f": a fall of {min(harm.share, 1):.0%}{above} (verdict.damage allows {case.damage:.0%}), "
        "so its forgetting means nothing"
        + ", unless retrained models lose as much"
        * bool(not case.references and harm.share < 2 * case.damage),
    )


def _no_trace(decision: Decision) -> tuple[str, str]:
    attacks = (decision.case.planned[f.test] for f in decision.powerful if f.test != OUTPUTS)
    tests = dict.fromkeys(attack.noun or attack.phrase for attack in attacks)
    (outputs,) = (finding for finding in decision.powerful if finding.test == OUTPUTS)
    # How far the model's losses would have to move towards the original's before the outputs test flagged them.
    way = next(
        (step / 100 for step in range(100) if outputs.blend and outputs.blend(step / 100) >= decision.threshold), 1
    )
    share = 0.0 if math.isnan(outputs.share) else outputs.share
    return (
        "no test finds the forget rows",
        f", in its outputs (AUC {outputs.auc:.2f}, where the original has {outputs.control_auc:.2f}) or by "
        f"{joined([*tests])}, though {max(share + way * (1 - share), way):.0%} of the original's advantage on all of "
        f"them would have shown ({_basis(decision.case)})",
    )


def _undecided(decision: Decision) -> tuple[str, str]:
    case = decision.case
    outputs = next((finding for finding in case.findings if finding.test == OUTPUTS), None)
    if outputs is None and not case.references and not case.alike:
        return (
            "there is nothing to compare the forget rows with",
            "; supply rows like them that no model saw (data.holdout, or --holdout in an audit), or retrained models "
            "(retrain.repeats=2, or --retrained)",
        )
    again = "; run the job's command again, which adds them and trains nothing twice"
    if outputs is None:
        unusable = ", since the original's or a retrained model's losses are no numbers"
        return "the job has no values to test", unusable if case.counts[0] else again
    wanted = [f"more forget {case.units}"]
    wanted += ["a holdout like the forget rows"] * (not case.alike) + ["retrained models"] * (case.references < 2)
    if outputs not in decision.powerful:
        return (
            "the tests cannot reliably find the forget rows even in the original",
            f" (it has AUC {outputs.control_auc:.2f}, and this model {outputs.auc:.2f}; {_basis(case)}), "
            "and to clear a model they must find them there by a wide margin; fine-tune the original until its loss on "
            "them is low, and if it is low already, this needs " + joined(wanted),
        )
    clean = f"its outputs show no trace (AUC {outputs.auc:.2f}, where the original has {outputs.control_auc:.2f})"
    if not case.counts[0]:
        return "no attack has run", f", and {clean}{again}"
    if not any(attack.clears for attack in case.planned.values()):
        needs = (
            "verdict.tests has such an attack, as its default does"
            if case.counts[0] > 1 and case.counts[1] != 1
            else f"there are more {case.units}"
        )
        return "no attack that could clear it has run", f", and {clean}; a hidden trace can show only if {needs}"
    return (
        "the attacks cannot reliably find the forget rows even in the original",
        f", and {clean}; this needs {joined([*wanted, 'a lower verdict.lr'])} ({_basis(case)})",
    )


def _basis(case: Case) -> str:
    other = f" and {case.counts[1]:,} {'held-out' if case.unseen == 'test' else 'unseen'}" * bool(case.counts[1])
    sizes = [f"{case.counts[0]:,} forget{other} {case.units}"] * bool(case.counts[0])
    against = f"against {case.references} retrained model{'s' * (case.references > 1)}"
    null = against if case.references else "assuming that the holdout is drawn like the forget rows"
    level = f"{100 * case.level:g}% false alarms"
    return ", ".join([*sizes, null, f"at most {level}" if case.alike else f"aiming at {level} without a holdout"])


def joined(words: Sequence[str], last: str = "or") -> str:
    """Join the words as a list in prose, such as `a, b or c`."""
    return f" {last} ".join(filter(None, (", ".join(words[:-1]), words[-1])))
