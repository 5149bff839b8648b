"""Estimates the geometry paper's Local Learning Coefficients (LLCs), and sums up a history of either kind of LLC."""

import math
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pandas as pd

from unlearn_lab import terminal
from unlearn_lab.config.llc import LLCSettings
from unlearn_lab.geometry.estimate import Estimate, load_estimates, save_estimates, standard_error
from unlearn_lab.geometry.sgld.profile import block_targets, estimate_targets, whole_target
from unlearn_lab.geometry.study import Point, Study
from unlearn_lab.job.splits import Splits
from unlearn_lab.measure.measurer import Measurer, Moment
from unlearn_lab.measure.stored import Measured, loaded, stored
from unlearn_lab.models.rows import Rows
from unlearn_lab.results import spreadsheet
from unlearn_lab.results.table import ANCHORED, Measurement
from unlearn_lab.store.files import write_text

_OF_ALL_EPOCHS = ("sensitivity", "sigma", "sigma_floor", "log_gsi", "largest_jump")


class PaperLLC(Measurer):
    def __init__(self, splits: Splits) -> None:
        super().__init__(splits)
        self.study = Study(self.job.llc.skip_last_block)

    def epoch(self, moment: Moment) -> Iterator[Measurement]:
        llc, at = self.job.llc, moment.at
        for split in (
            one for one in moment.evidence.splits if one in llc.splits and moment.is_due(self.job.paper_when)
        ):
            losses = [row.value for row in moment.rows if (row.metric, row.split) == ("loss", split)]
            for suffix, model in moment.models(split):
                with moment.unless_pruned():
                    estimates, traces = measure_llc(self.splits, model, split, f"LLC, {moment.label}, {split}", llc)
                    self.traces[f"{moment.label}/{at.epoch}/{split}{suffix}"] = traces
                    moment.llc.update({} if suffix else {split: estimates})
                    yield from _rows(replace(at, split=split), estimates, suffix)
            if split not in moment.llc or not losses:
                self.study.whole = False
            elif at.phase != "retrain":
                self.study.curves.setdefault(split, []).append(Point(at.phase, at.epoch, losses[0], moment.llc[split]))

    def summary(self, table: pd.DataFrame) -> Iterator[Measurement]:
        yield from signature_rows(self.study, self.diverged)
        if self.study.curves:
            write_text(self.job.folder / "traces.csv", spreadsheet.to_csv(_whole_model_traces(self.study)))


def measure_llc(
    splits: Splits, subject: Measured, split: str, label: str, settings: LLCSettings, by_block: bool = True
) -> tuple[dict[str, Estimate], Path]:
    """Estimate the Local Learning Coefficient of each block and the whole model, or of a frozen encoder's head.

    Return the estimates by layer, and the file that holds their chains' traces.
    """
    setup, rows = splits.setup, llc_rows(splits, split, settings)
    sampler = settings.sampler(len(rows) / math.log(len(rows)) if settings.n_beta == "by_size" else settings.n_beta)

    def compute(folder: Path) -> None:
        with loaded(setup, subject) as model, terminal.progress(label, 1) as advance:
            whole = whole_target(model, bool(setup.inputs.encoder))
            targets = [*block_targets(model), whole] if by_block else [whole]
            bounded = replace(sampler, memory_gb=setup.llc_memory_gb)
            estimates = estimate_targets(model, rows, bounded, targets, engine=settings.engine, progress=advance)
        save_estimates(estimates, folder / "traces.npz")

    key = {
        "rows": rows.digest,
        "by_block": by_block,
        "engine": settings.engine,
        "sampler": {name: value for name, value in asdict(sampler).items() if name != "memory_gb"},
    }
    traces = stored(setup, "llc", 1, subject, key, compute, "llc").file("traces.npz")
    return load_estimates(traces), traces


def llc_rows(splits: Splits, split: str, settings: LLCSettings) -> Rows:
    rows = splits.rows(split)
    return splits.inputs.task.shorten(rows, settings.max_length) if settings.max_length else rows


def signature_rows(study: Study, diverged: Collection[str]) -> Iterator[Measurement]:
    """Yield the study's signatures, of the phases that ran to their end. Some need every epoch of a phase."""
    for curve in study.curves.values():
        curve[:] = [point for point in curve if point.phase not in diverged]
    for found in study.signatures():
        if study.whole or found.metric not in _OF_ALL_EPOCHS:
            at = Measurement(phase=found.at.phase, epoch=found.at.epoch, split=found.split, layer=found.layer)
            metric = found.metric + ANCHORED * study.anchored
            yield replace(at, metric=metric, value=found.value, stderr=found.stderr, health=found.health, dof=found.dof)


def _rows(at: Measurement, estimates: dict[str, Estimate], suffix: str) -> Iterator[Measurement]:
    for layer, estimate in estimates.items():
        row = replace(at, layer=layer, health=estimate.health, n_beta=float(estimate.n_beta), dof=estimate.dof)
        yield replace(row, metric=f"llc{suffix}", value=estimate.value, stderr=estimate.stderr)
        if len(estimate.twin):
            spread = standard_error(estimate.descent_units)
            yield replace(row, metric=f"llc_descent{suffix}", value=estimate.descent, stderr=spread)


def _whole_model_traces(study: Study) -> pd.DataFrame:
    """Tabulate the whole model's chains at the ends of phases, so that they can be plotted without the store.

    A value is n_beta times the rise in loss at one draw of one unit, which is a chain or a pair with opposite noise.
    """
    records = []
    for split in study.curves:
        for point in study.ends(split):
            *_, whole = point.estimates.values()
            for (unit, draw), rise in np.ndenumerate(np.empty((0, 0)) if whole.diverged else whole.n_beta * whole.rise):
                records.append((point.phase, split, unit + 1, draw + 1, rise))
    return pd.DataFrame(records, columns=["phase", "split", "unit", "draw", "value"])
