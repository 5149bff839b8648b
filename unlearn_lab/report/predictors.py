"""Tables over all of a sweep's jobs: how well each detector finds an edited layer, and what predicts recovery."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from unlearn_lab.report.cells import Cell
from unlearn_lab.report.drawing import PHASE_NAMES
from unlearn_lab.report.labels import telling
from unlearn_lab.report.table_formats import Table
from unlearn_lab.results.load import StoredJob

DETECTORS = {"Algorithm 1": "largest_jump", "LLC band": "llc_edit_target", "weight band": "weight_edit_target"}
DETECTORS |= {"Algorithm 1, anchored": "largest_jump_anchored", "anchored band": "llc_edit_target_anchored"}
FEWEST_JOBS = 5
# The methods that change all blocks or none, so that naming any layer for them is a false alarm.
_EVERYWHERE = {"ga", "npo", "kga", "graddiff", "simnpo", "undial", "retain_finetune", "none", "retrain", "wga", "ceu"}
_EVERYWHERE |= {"satimp", "pdu", "altpo", "idk_nll", "idk_dpo", "npo_sam", "scrub", "task_vector", "newton"}
_MEASURES = {  # name: kind, metric, split
    "forget loss": ("behaviour", "loss", "forget"),
    "retain loss": ("behaviour", "loss", "retain"),
    "forget accuracy": ("behaviour", "accuracy", "forget"),
    "exact memorization": ("behaviour", "exact_memorization", "forget"),
    "extraction strength": ("behaviour", "extraction_strength", "forget"),
    "membership AUC, by loss": ("behaviour", "mia_loss", "forget"),
    "membership AUC, by Min-K%++": ("behaviour", "mia_min_k_plus_plus", "forget"),
    "truth score": ("behaviour", "truth_score", "forget"),
    "ROUGE-L": ("behaviour", "rouge_l", "forget"),
    "forget loss at 4 bits": ("behaviour", "loss_4bit", "forget"),
    "gap to retrained": ("behaviour", "gap", "forget"),
    "forget LLC": ("geometry", "llc", "forget"),
    "retain LLC": ("geometry", "llc", "retain"),
    "forget descent": ("geometry", "llc_descent", "forget"),
    "forget sigma": ("geometry", "sigma", "forget"),
    "retain sigma": ("geometry", "sigma", "retain"),
    "log GSI": ("geometry", "log_gsi", None),
    "anchored forget LLC": ("geometry", "llc_anchored", "forget"),
    "anchored retain LLC": ("geometry", "llc_anchored", "retain"),
    "anchored forget sigma": ("geometry", "sigma_anchored", "forget"),
    "anchored retain sigma": ("geometry", "sigma_anchored", "retain"),
    "anchored log GSI": ("geometry", "log_gsi_anchored", None),
    "LLC gap to retrained": ("geometry", "llc_gap", "forget"),
}


def detection(cells: Sequence[Cell]) -> Iterator[Table]:
    keys, lines, calls = telling([cell.settings for cell in cells], ["method"]), [], []
    for cell, job, phase in ((c, j, p) for c in cells for j in c.jobs for p in ("unlearn", "relearn")):
        found = {row.metric: row.value for row in job.rows[job.rows.phase == phase].itertuples()}
        if not any(metric in found for metric in DETECTORS.values()):
            continue
        line = {key: cell.settings.get(key) for key in keys} | {"seed": _seed(job), "after": PHASE_NAMES[phase]}
        lines.append(line | {name: _named(found, metric) for name, metric in DETECTORS.items()})
        if cell.method in ("rmu", *_EVERYWHERE) and not cell.settings.get("audit.unlearned"):
            truth = cell.settings["method.layer"] if cell.method == "rmu" else 0
            calls += [(name, line["after"], truth, found[m]) for name, m in DETECTORS.items() if m in found]
    scored = pd.DataFrame(calls, columns=["detector", "after", "truth", "named"])
    if scored.truth.any() and not scored.truth.all():
        rows = [
            {"detector": detector, "after": after}
            | {"hits": _count((some.named == some.truth)[some.truth > 0])}
            | {"another layer": _count(((some.named != some.truth) & (some.named > 0))[some.truth > 0])}
            | {"false alarms": _count((some.named > 0)[some.truth == 0])}
            | {"undefined": _count(some.named.isna())}
            for (detector, after), some in scored.groupby(["detector", "after"], sort=False)
        ]
        caption = "A hit names RMU's own layer. A false alarm names any layer for a method that changes all or none."
        yield Table("detector_scores", "How the detectors fared", caption, rows)
    if lines:
        caption = (
            "Each detector's layer, or its band with the target last. Trust the weights first: Algorithm 1 names a "
            "layer for almost any model, and an LLC's band raises false alarms, or is undefined if its LLCs are unsure."
        )
        yield Table("detected_edits", "Localized edits", caption, lines)


def prediction(cells: Sequence[Cell]) -> Iterator[Table]:
    """Tabulate how well each measure predicts the forget loss after one epoch of relearning.

    The cells must differ only in how they unlearn.
    """
    jobs = [Cell(cell.settings, [job]) for cell in cells for job in cell.jobs]
    left = [
        job.stat("loss", phase="relearn", split="forget", epoch=1).value - job.end("loss", "finetune", "forget").value
        for job in jobs
    ]
    rows: list[dict[str, Any]] = []
    for name, (kind, metric, split) in _MEASURES.items():
        layer = cells[0].whole if metric in ("llc", "llc_descent", "llc_anchored") else None
        values = [job.end(metric, "unlearn", split, layer=layer).value for job in jobs]
        pairs = pd.DataFrame({"measure": values, "left": left}).dropna()
        if len(pairs) >= FEWEST_JOBS and pairs.nunique().min() > 1:
            rho = float(pairs.measure.corr(pairs.left, method="spearman"))
            low, high = spearman_interval(rho, len(pairs))
            figures = {"Spearman": rho, "95% from": low, "95% to": high}
            rows.append(
                {"measure": name, "kind": kind, "jobs": len(pairs)} | {k: round(v, 2) for k, v in figures.items()}
            )
    if rows:
        caption = (
            "The rank correlation, over jobs, of a measure at the end of unlearning with the forget loss that is left "
            "after one epoch of relearning, less the original's. The interval takes the jobs as independent; those "
            "that share a seed or a method are not, so it is too narrow if anything."
        )
        yield Table(
            "prediction", "What predicts recovery", caption, sorted(rows, key=lambda row: -abs(row["Spearman"]))
        )


def spearman_interval(rho: float, n: int) -> tuple[float, float]:
    """Return a 95% interval for Spearman's rho, by Fisher's z with the variance of Bonett and Wright (2000).

    The z of a perfect rho is infinite, so that rho counts as one swap of neighbouring ranks short of perfect.
    """
    nearest = 1 - 12 / (n**3 - n)
    z, half = math.atanh(max(min(rho, nearest), -nearest)), 1.96 * math.sqrt((1 + rho**2 / 2) / (n - 3))
    return min(math.tanh(z - half), rho), max(math.tanh(z + half), rho)


def _named(found: dict[str, float], metric: str) -> str | None:
    if metric not in found or math.isnan(target := found[metric]):
        return "undefined" if metric in found else None
    first = found.get(metric.replace("target", "first"), target)
    return (
        "no localized edit" if target == 0 else f"{target:.0f}" if first == target else f"{first:.0f} to {target:.0f}"
    )


def _count(flags: pd.Series) -> str:
    return f"{flags.sum()} of {len(flags)}"


def _seed(job: StoredJob) -> int:
    return job.record["settings"]["seed"]
