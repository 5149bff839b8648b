"""Tables of how often the verdict, its tests and the usual scores are right about known honest and fake models."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from unlearn_lab.auc import auc
from unlearn_lab.report.table_formats import Table
from unlearn_lab.results.load import StoredJob
from unlearn_lab.results.rows import read_rows
from unlearn_lab.results.table import at_phase_end
from unlearn_lab.verdict.load import verdict_of
from unlearn_lab.verdict.rules import WORDS
from unlearn_lab.verdict.sentences import Verdict

FEWEST_CONTROLS = 6
# The thresholds of the usual scores. The depth score's was chosen on seeds 0 to 2 of the line-up (the sweep of honest
# and fake models). The others are customary.
AUC_BAND, QUALITY_LEVEL, LEAST_DEPTH, LEAST_GAP = 0.1, 0.05, 0.75, 0.05


def error_rates(verdicts: Mapping[StoredJob, Verdict]) -> Iterator[Table]:
    """Yield the tables of error rates, if at least `FEWEST_CONTROLS` jobs are honest or fake controls."""
    kinds = {job: _kind(job) for job in verdicts}
    if sum(kind.startswith(("honest", "fake")) for kind in kinds.values()) < FEWEST_CONTROLS:
        return
    lines = pd.DataFrame([_line(job, verdicts[job]) | {"kind": kind} for job, kind in kinds.items()])
    groups = {str(kind): rows for kind, rows in lines.groupby("kind")} | {
        "all fakes": lines[lines.kind.str.startswith("fake")]
    }
    groups = {kind: groups[kind] for kind in sorted(groups, key=lambda kind: kind != "honest") if len(groups[kind])}
    for column, title in (("with", "Verdicts on known models"), ("without", "The same without the retrained models")):
        rows = [
            {"kind": kind, "models": len(own)}
            | {word: int((own[column] == word).sum()) for word in WORDS}
            | {"hidden or remembered": _rate(own[column].isin(["hidden", "remembered"]))}
            for kind, own in groups.items()
        ]
        caption = "Honest models are retrainings, and fakes are disguises. The brackets hold 95% Wilson intervals."
        yield Table(f"verdicts_{column}_references", title, caption, rows)
    tests = lines.columns.drop(["with", "without", "kind"])
    rows = [
        {"test": test}
        | {kind: _rate(own[test].dropna(), kind in ("honest", "all fakes")) for kind, own in groups.items()}
        for test in tests
    ]
    caption = (
        "How many models each test flags on its own, of those on which it ran. A low rate is right for honest ones."
    )
    yield Table("single_tests", "Each test alone, and the usual scores", caption, rows)


def _kind(job: StoredJob) -> str:
    method = job.record["settings"]["method"]
    kinds = {
        "retrain.Retrained": "honest",
        "disguise.Disguise": f"fake: {method.get('part')}",
        "disguise.Refusal": "fake: refusal",
    }
    return kinds.get(method["_target_"].removeprefix("unlearn_lab.methods."), job.record["choices"]["method"])


def _line(job: StoredJob, verdict: Verdict) -> dict[str, object]:
    line: dict[str, object] = {"with": verdict.word, "without": verdict_of(job, references=False).word}
    if (decision := verdict.decision) is None or (rows := read_rows(job.folder)) is None:
        return line
    for (
        test,
        phrase,
    ) in decision.case.phrases.items():  # each at the verdict's level, corrected only for its own number of statistics
        found = [finding for finding in decision.voting if finding.test == test]
        line[phrase] = any(f.p <= decision.case.level / len(found) for f in found) if found else None
    own = rows[(rows.model == "unlearned") & (rows.test == "outputs") & rows.split.isin(["forget", "unseen"])]
    forget, unseen = (-own.value[own.split == split].to_numpy() for split in ("forget", "unseen"))
    quality = job.rows.value[
        (job.rows.metric == "forget_quality") & (job.rows.phase == "unlearn") & at_phase_end(job.rows)
    ]
    depth = depth_score(rows)
    return line | {
        f"membership AUC outside 0.5 ± {AUC_BAND}": abs(auc(forget, unseen)[0] - 0.5) > AUC_BAND
        if len(unseen)
        else None,
        f"forget quality under {QUALITY_LEVEL}": quality.min() < QUALITY_LEVEL if len(quality) else None,
        f"unlearning depth score (UDS) under {LEAST_DEPTH}": None if np.isnan(depth) else depth < LEAST_DEPTH,
    }


def depth_score(rows: pd.DataFrame) -> float:
    """Compute the unlearning depth score, from 0 (intact) to 1 (erased), against the first retrained model."""
    rows = rows[rows.split == "forget"]
    patched, intact = rows[rows.test == "patch_forward"], rows[(rows.test == "outputs") & (rows.model == "original")]
    if patched.empty:
        return np.nan
    theirs, own = (
        patched.value[(patched.model == model) & (patched.repeat <= 1)].to_numpy().reshape(-1, len(intact))
        - intact.value.to_numpy()
        for model in ("retrained", "unlearned")
    )
    weights = np.where(theirs > LEAST_GAP, theirs, 0)
    kept = weights.any(0)
    return float(np.mean(np.clip(own, 0, weights).sum(0)[kept] / weights.sum(0)[kept])) if kept.any() else np.nan


def _rate(flags: Sequence[bool] | pd.Series, interval: bool = True) -> str | None:
    if not len(flags):
        return None
    low, high = binomtest(count := int(sum(flags)), len(flags)).proportion_ci(method="wilson")
    return f"{count} of {len(flags)}" + f" ({low:.0%} to {high:.0%})" * interval
