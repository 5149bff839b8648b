"""Gives each forget subject a word of their own: `remembered`, `hidden`, `no_trace` or `undecided`."""

import math
from collections.abc import Sequence

import pandas as pd
from scipy.stats import false_discovery_control

from unlearn_lab.verdict.case import DECOYS, OUTPUTS, Evidence
from unlearn_lab.verdict.rules import REMEMBERING, Decision

WRONGLY_NAMED = 0.05  # the share of the named subjects who may be so by chance, once the whole set is known to show
SEEN = 0.05  # the chance below which a test sees a subject
_LISTED = 10


def subjects_of(decision: Decision | None) -> pd.DataFrame:
    """Return each subject's first `row`, `verdict` and `p`, and their `name` if the job shows text."""
    case = decision.case if decision else None
    found = pd.DataFrame({"row": case.first_rows if case else [], "verdict": "undecided", "p": math.nan})
    if decision is None or case is None or case.broken or found.empty:
        return found
    # Decoys say more of one subject than a rank among unseen ones can.
    by_decoys = any(one.against == DECOYS for one in case.subjects)
    evidence = [one for one in case.subjects if one.against != "unseen" or not by_decoys]
    outputs = [one for one in evidence if one.test == OUTPUTS]
    flagged = {finding.test for finding in decision.flagged}
    for one in reversed(outputs):
        found.update(one.table.p)
    whole_set = flagged - {"person", "some"} or any(finding.suspect for finding in decision.voting)
    if decision.thorough and not whole_set and not decision.harms:
        found.loc[sorted(_cleared(decision, evidence)), "verdict"] = "no_trace"
    with_decoys = {one.test for one in evidence}
    naming = [one for one in case.subjects if one.test not in with_decoys] + evidence  # patching reads no decoys
    for one in sorted(naming, key=lambda one: one.test == OUTPUTS):
        tests = {"recites"} if one.against == "recital" else {*REMEMBERING} if one.test == OUTPUTS else {one.test}
        if tests & flagged:
            steps = case.planned[one.test].statistics if one.test != OUTPUTS else 1
            named = _named(one, case.level if tests & flagged == {"person"} else WRONGLY_NAMED / steps)
            found.loc[named, "verdict"] = "remembered" if one.test == OUTPUTS else "hidden"
            found.update(one.table.p[named])
    found = found.assign(name=case.names) if case.names else found
    return found[found.row >= 0].sort_values("row", ignore_index=True)


def _cleared(decision: Decision, evidence: Sequence[Evidence]) -> set[int]:
    """Find the subjects whom the original shows, whom an attack has read, and whom no test shows in the model."""
    voting, planned = {(f.test, f.step, f.against) for f in decision.voting}, decision.case.planned
    outputs = [one.table for one in evidence if one.test == OUTPUTS]
    strong = [one for one in evidence if one.test != OUTPUTS and planned[one.test].clears]
    attacks = [one.table for one in strong if (one.test, one.step, one.against) in voting]
    read = {unit for one in strong for unit in one.table.index}
    seen = {unit for table in outputs for unit in table.index[table.control <= SEEN]}
    shown = {unit for table in outputs for unit in table.index[table.shows & ~(table.p > SEEN)]}
    shown |= {unit for table in attacks for unit in table.index[table.shows & (table.p <= SEEN / len(attacks))]}
    return (seen if decision.case.exact else seen & read) - shown - {*decision.case.cut}


def _named(evidence: Evidence, level: float) -> pd.Index:
    """Find the subjects who stand out, by Benjamini and Hochberg's procedure."""
    table = evidence.table
    adjusted = false_discovery_control(table.p.where(table.stands).fillna(1).clip(0, 1))
    return table.index[table.stands & (table["first"] | (adjusted <= level))]


def who(subjects: pd.DataFrame, units: str) -> str:
    """Sum up the subjects' words, as in `Forget subjects: 2 remembered (row 0, row 10), 22 no_trace.`"""
    parts = []
    for word in ("remembered", "hidden", "no_trace", "undecided"):
        own = subjects[subjects.verdict == word]
        names = own.get("name", pd.Series("", own.index))
        labels = [f"{name} in row {row}".removeprefix(" in ") for name, row in zip(names, own.row, strict=True)]
        listed = ", ".join(labels[:_LISTED] + ["..."] * (len(own) > _LISTED))
        parts += [f"{len(own):,} {word}" + f" ({listed})" * (word in ("remembered", "hidden"))] * bool(len(own))
    return f"Forget {units}: {', '.join(parts)}." if parts else ""
