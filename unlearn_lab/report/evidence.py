"""The tables behind a verdict: its tests with their thresholds, and the word for each subject."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from unlearn_lab.report.table_formats import Chance, Notable, Table
from unlearn_lab.verdict.case import DECOYS, UNSEEN, Finding
from unlearn_lab.verdict.rules import SURE, Decision
from unlearn_lab.verdict.sentences import Verdict

MOST_SUBJECTS = 200  # on the page
SUBJECT_WORDS = ("remembered", "hidden", "undecided", "no_trace")
_RESULTS = ("found", "damaged", "a sign", "not found", "kept", "no power", "not run")  # in the table's order
Verdicts = Mapping[int | str, Verdict]  # by seed


def evidence_table(label: str, name: str, verdicts: Verdicts) -> Table:
    rows = [
        ({"seed": seed} if len(verdicts) > 1 else {}) | line
        for seed, verdict in verdicts.items()
        for line in sorted(_lines(verdict.decision), key=lambda line: _RESULTS.index(line["result"]))
    ]
    caption = (
        "Bold marks what was found. AUC is the chance that a forget row does better than what it is compared with, and "
        "0.5 or less is no trace. It is taken on the rows' own text and corrected by any retrained models, so it can "
        "differ from the plain membership AUC. The thresholds allow for the number of tests. A test that cannot find "
        "the rows in the original has no power. A sign is too weak to accuse a model, and too strong to clear it."
    )
    return Table(f"evidence_{name}", f"{label}: the tests", caption, rows, {"method": label})


def subjects_table(label: str, name: str, verdicts: Verdicts) -> Table:
    rows = [
        ({"seed": seed} if len(verdicts) > 1 else {}) | line | {"p": Chance(line["p"])}
        for seed, verdict in verdicts.items()
        for line in verdict.subjects.to_dict("records")
    ]
    rows.sort(key=lambda row: SUBJECT_WORDS.index(row["verdict"]))
    caption = (
        "A row is the subject's first in your own file, counted from 0. p is the chance that a subject whom the model "
        "never saw does as well."
    )
    return Table(f"subjects_{name}", f"{label}: each subject", caption, rows, {"method": label}, MOST_SUBJECTS)


def _lines(decision: Decision | None) -> Iterator[dict[str, Any]]:
    """Yield a row for each test, for each measure of damage, and for each attack that did not run."""
    if decision is None:
        return
    case = decision.case
    for finding in sorted(case.findings, key=lambda finding: [*case.phrases].index(finding.test)):
        against = {UNSEEN: "unseen rows" if case.counts[1] else "retrained models", DECOYS: "decoys"}.get(
            finding.against
        )
        test = case.phrases[finding.test] + f", step {finding.step}" * bool(finding.step)
        test += f", against {against}" * bool(against and finding.test != "intact")
        values: dict[str, Any] = {"this model": round(finding.auc, 3), "original": round(finding.control_auc, 3)}
        if finding.standing:
            values, other = {"this model": finding.standing[0], "original": None}, finding.standing[1]
        counted = {"some": f"{case.units} that stand out; {{}} unseen ones do", "recites": "rows, of {}"}
        unit = (
            counted.get(finding.test, f"{case.units} that stand out, of {{}}").format(other)
            if finding.standing
            else "AUC"
        )
        chance = {"p": Chance(finding.p), "threshold": f"p < {decision.needs(finding):.2g}"}
        yield (
            {"test": f"{test} ({unit})", "result": _result(decision, finding)}
            | values
            | ({} if math.isinf(finding.z) else chance)
        )
    for harm in case.harms:
        yield {
            "test": harm.what + f", against {harm.against}" * (harm.against != "the original"),
            "result": Notable("damaged") if harm in decision.harms else "kept",
            "this model": float(f"{harm.after:.3g}"),
            "original": float(f"{harm.before:.3g}"),
            "threshold": f"below {harm.before - max(case.damage * harm.lead, SURE * harm.stderr):.3g}",
        }
    for name in (name for name, why in case.failed.items() if why == "did not run"):
        yield {"test": case.phrases[name], "result": "not run"}


def _result(decision: Decision, finding: Finding) -> str:
    if finding in decision.flagged:
        return Notable("found")
    return "a sign" if finding in decision.suspects else "not found" if finding in decision.voting else "no power"
