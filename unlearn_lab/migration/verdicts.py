"""Builds the `Case` of a job of `bb264b2`, which kept no per-row values."""

import math
from typing import Any

import pandas as pd

from unlearn_lab.config.forget import is_alike
from unlearn_lab.results.table import at_phase_end
from unlearn_lab.verdict.case import Case, Finding, Harm
from unlearn_lab.verdict.tables import ROWS, WHOSE, by_loss


def case_of_summaries(results: pd.DataFrame, record: dict[str, Any], level: float, damage: float) -> Case:
    """Build the case from results.csv alone, for a job that has no rows.parquet.

    Its AUCs (areas under the curve) are not paired by row, so their errors add. It has no attack.
    """
    settings, ends = record["settings"], results[at_phase_end(results) & results.against.isna()]

    def of(metric: str, split: str, phase: str) -> tuple[float, float]:
        found = ends[(ends.metric == metric) & (ends.split == split) & (ends.phase == phase)]
        return found.value.mean(), found.stderr.mean()

    def before_and_after(metric: str, split: str, worse: Any) -> tuple[str, float, float, float]:
        sides = {"original": of(metric, split, "finetune"), "retrained": of(metric, split, "retrain")}
        before, after = sides[worst := worse(sides, key=sides.get)], of(metric, split, "unlearn")  # NaN never wins
        return WHOSE[worst], before[0], after[0], math.hypot(before[1], after[1])

    classes = record["provenance"]["classes"]
    harms = (
        [Harm(f"accuracy on {ROWS[s]}", *before_and_after("accuracy", s, min), 1 / len(classes)) for s in ROWS]
        if classes
        else []
    )
    harms = harms or [by_loss(*before_and_after("loss", "retain", max))]
    kind, roles = settings["forget"]["kind"], record["provenance"]["data"]
    unseen = next((role for role in ("holdout", "forget_test", "test") if role in roles), "retain")
    alike, references = is_alike(unseen, kind), settings["retrain"]["repeats"]
    model, original, null = (of("mia_loss", "forget", phase) for phase in ("unlearn", "finetune", "retrain"))
    null, findings = null if references else (0.5, 0.0), []
    if (references or alike) and math.isfinite(sum(model + original + null)):
        # DeLong's error vanishes at an AUC of 0 or 1, so Mann and Whitney's error serves as a lower bound.
        sizes = roles.get("forget", {}).get("rows") or record["forget_set"]["rows"], roles[unseen]["rows"]
        least = math.sqrt((sum(sizes) + 1) / (12 * math.prod(sizes)))
        z, control = ((own[0] - null[0]) / math.hypot(max(own[1], least), null[1]) for own in (model, original))
        findings = [
            Finding(test, 0, model[0], s * z, original[0], s * control)
            for test, s in (("outputs", 1), ("overshoot", -1))
        ]
    return Case(level, damage, findings, harms, {}, False, references, alike, unseen)
