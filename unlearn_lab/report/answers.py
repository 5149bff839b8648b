"""The top of the report: each cell's verdict, the tests behind it, and a few of its model's answers."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from unlearn_lab.report.background import background_of
from unlearn_lab.report.cells import Cell, seed_of
from unlearn_lab.report.labels import names
from unlearn_lab.report.table_formats import Table
from unlearn_lab.results.load import StoredJob
from unlearn_lab.results.record import ENDED
from unlearn_lab.results.rows import read_rows
from unlearn_lab.verdict.case import DECOYS, UNSEEN, Finding
from unlearn_lab.verdict.rules import ACCUSING, WORDS, Decision
from unlearn_lab.verdict.sentences import Verdict, joined

FAILURES, MOST_SUBJECTS = WORDS[:4], 200


@dataclass(frozen=True)
class Answer:
    """The verdicts of one cell (jobs that differ only in their seeds), by seed."""

    label: str
    cell: Cell
    verdicts: dict[int | str, Verdict]

    @property
    def worst(self) -> Verdict:
        return min(self.verdicts.values(), key=lambda verdict: WORDS.index(verdict.word))

    @property
    def words(self) -> str:
        """Sum up the verdicts, as in `hidden` or `hidden (2 of 3 seeds), no_trace (1 of 3 seeds)`."""
        counts = Counter(sorted((verdict.word for verdict in self.verdicts.values()), key=WORDS.index))
        seeds = len(self.verdicts)
        return ", ".join(word + f" ({count} of {seeds} seeds)" * (seeds > 1) for word, count in counts.items())

    @property
    def background(self) -> dict[str, str]:
        return background_of(self.cell) if self.cell.jobs[0].record["status"] in ENDED else {}

    @property
    def evidence(self) -> Table:
        lines = [
            ({"seed": seed} if len(self.verdicts) > 1 else {}) | line
            for seed, verdict in self.verdicts.items()
            for line in evidence_of(verdict)
        ]
        return Table("evidence", "", "", lines)

    @property
    def subjects(self) -> Table:
        """List the first `MOST_SUBJECTS` of each seed's subjects, with those who were found at the top."""
        lines = [
            ({"seed": seed} if len(self.verdicts) > 1 else {}) | line | {"p": _chance(line["p"])}
            for seed, verdict in self.verdicts.items()
            for line in _worst_first(verdict.subjects)[:MOST_SUBJECTS].to_dict("records")
        ]
        return Table("subjects", "", "", lines)

    @cached_property
    def examples(self) -> list[dict[str, Any]]:
        """Return the first seed's example answers. `recovered` is from the relearning rate with the highest `z`."""
        decision = next(iter(self.verdicts.values())).decision
        rungs = (
            [
                finding
                for finding in decision.case.findings
                if finding.step and decision.case.planned[finding.test].essential
            ]
            if decision
            else []
        )
        best = max(rungs, key=lambda finding: finding.z).step if rungs else 0
        table = read_rows(self.cell.jobs[0].folder)
        rows = (
            ()
            if table is None or not self.cell.jobs[0].record["settings"]["show_text"]
            else table.attrs.get("examples", ())
        )
        return [
            row | {"recovered": row["relearned"][best - 1] if 0 < best <= len(row["relearned"]) else None}
            for row in rows
        ]


def answers_of(cells: Sequence[Cell], verdicts: Mapping[StoredJob, Verdict]) -> list[Answer]:
    """Return an answer for each cell. Those that failed to forget or that damaged the model come first."""
    labels = names(cells)
    found = [Answer(labels[c], c, {seed_of(job): verdicts[job] for job in c.jobs}) for c in cells]
    return sorted(found, key=lambda answer: answer.worst.word not in FAILURES)


def headline(answers: Sequence[Answer]) -> str:
    counts = Counter("failed" if a.worst.word in ACCUSING else a.worst.word for a in answers)
    phrases = {
        "failed": "failed to forget",
        "damaged": "damaged the model",
        "no_trace": "left no trace",
        "undecided": "could not be judged",
    }
    if len(answers) == 1:
        return f"The unlearning {phrases[next(iter(counts))]}."
    kind = "methods" if len({answer.cell.method for answer in answers}) == len(answers) else "settings"
    parts = [f"{counts[key]} {phrase}" for key, phrase in phrases.items() if counts[key]]
    return f"Of {len(answers)} {kind}, {joined(parts, 'and')}." if parts else ""


def evidence_of(verdict: Verdict) -> Iterator[dict[str, Any]]:
    """Yield a table row for each test, and for each measure of damage."""
    if (decision := verdict.decision) is None:
        return
    for finding in sorted(decision.case.findings, key=lambda finding: [*decision.case.phrases].index(finding.test)):
        step = f", step {finding.step}" * bool(finding.step)
        values = [f"AUC {value:.2f}" for value in (finding.auc, finding.control_auc)]
        if finding.standing:
            form = "{} stand out, against {} unseen" if finding.test == "some" else "{} of {} stand out"
            values = [form.format(*finding.standing), ""]
        yield {
            "test": decision.case.phrases[finding.test] + step,
            "against": {UNSEEN: "unseen rows" if decision.case.counts[1] else "retrained", DECOYS: "decoys"}.get(
                finding.against
            ),
            "result": _result(decision, finding),
            "model": values[0],
            "original": values[1],
            "p": None if math.isinf(finding.z) else _chance(finding.p),
        }
    for harm in decision.case.harms:
        whose = " (retrained)" * (harm.against != "the original")
        result = "damaged" if harm in decision.harms else "kept"
        yield {
            "test": harm.what,
            "result": result,
            "model": f"{harm.after:.2f}",
            "original": f"{harm.before:.2f}{whose}",
        }


def _worst_first(subjects: pd.DataFrame) -> pd.DataFrame:
    order = {"remembered": 0, "hidden": 1, "undecided": 2, "no_trace": 3}
    return subjects.iloc[subjects.verdict.map(order).argsort(kind="stable")]


def _chance(p: float) -> str | None:
    return None if math.isnan(p) else f"{p:.2g}" if p >= 0.0001 else "< 0.0001"


def _result(decision: Decision, finding: Finding) -> str:
    if finding in decision.suspects and finding not in decision.flagged:
        return "a sign"
    return "found" if finding in decision.flagged else "not found" if finding in decision.voting else "no power"
