"""Estimates the anchored Local Learning Coefficients (LLCs) of a job's checkpoints, as result rows.

All checkpoints share one localization, which is the strength of the chains' pull back to the checkpoint.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab import terminal
from unlearn_lab.errors import notify
from unlearn_lab.geometry.anchored.estimate import AnchoredEstimate
from unlearn_lab.geometry.anchored.profile import Anchor, part_targets
from unlearn_lab.geometry.estimate import load_estimates, save_estimates
from unlearn_lab.geometry.sgld.profile import block_targets, whole_target
from unlearn_lab.geometry.study import Point, Study
from unlearn_lab.job.splits import Splits
from unlearn_lab.measure.llc import llc_rows, signature_rows
from unlearn_lab.measure.measurer import Measurer, Moment
from unlearn_lab.measure.stored import Measured, stored
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.results.table import Measurement
from unlearn_lab.store.files import arrays_in

# The fields of the sampler that the localization depends on.
_OF_THE_FACTORS = ("n_beta", "seed", "batch_tokens", "factor_tokens", "scored_tokens")


class AnchoredLLC(Measurer):
    """`localization` is None until the original is trained, and NaN if none suits it. Earlier epochs wait for it."""

    def __init__(self, splits: Splits) -> None:
        super().__init__(splits)
        self.sampler, self.localization = self.job.anchored.sampler(self.job.llc.seed), self.job.anchored.localization
        self.study = Study(self.job.llc.skip_last_block, anchored=True)
        self.waiting: list[Moment] = []

    def epoch(self, moment: Moment) -> Iterator[Measurement]:
        self.waiting += [moment] * moment.is_due(self.job.anchored_when)
        if self.waiting and self.localization is None and moment.at.phase == "finetune" and moment.end.last:
            self._choose_localization(moment.end.checkpoint)
        while self.waiting and self.localization is not None:
            due, whole, self.study.whole = self.waiting.pop(0), self.study.whole, False
            with due.unless_pruned():
                yield from list(self._rows(due.at, due.end.checkpoint, due.label))
                self.study.whole = whole

    def summary(self, table: pd.DataFrame) -> Iterator[Measurement]:
        return signature_rows(self.study, self.diverged)

    def _choose_localization(self, original: Checkpoint) -> None:
        """Choose the strongest localization that any split needs at the original."""
        self.localization = float(np.max([self._localization(original, split) for split in self.job.llc.splits]))
        if math.isnan(self.localization):
            notify(
                "The original's predictions are saturated, so no localization can be chosen from their curvature, and "
                "the job has no anchored LLCs. Set anchored.localization to get them."
            )

    def _rows(self, at: Measurement, checkpoint: Checkpoint, label: str) -> Iterator[Measurement]:
        assert self.localization is not None
        for split in () if math.isnan(self.localization) else self.job.llc.splits:
            estimates, (entropy, error) = self._estimates(checkpoint, split, label, at.epoch)
            here = replace(at, split=split)
            for layer, found in estimates.items():
                row = replace(here, layer=layer, n_beta=float(found.n_beta))
                known = replace(row, value=found.value, stderr=found.stderr, health=found.health, dof=found.dof)
                yield replace(known, metric="llc_anchored")
                yield _number(row, "llc_quadratic", found.quadratic)
            yield _number(replace(here, stderr=float(error)), "anchored_entropy", entropy)
            yield _number(here, "anchored_localization", self.localization)
            if at.phase != "retrain":
                self.study.curves.setdefault(split, []).append(Point(at.phase, at.epoch, math.nan, estimates))

    def _localization(self, original: Checkpoint, split: str) -> np.ndarray:
        def compute(folder: Path) -> None:
            np.savez(folder / "localization.npz", self._anchor(original, split).localization())

        key = self._key(split, "localization") | {"sampler": {n: getattr(self.sampler, n) for n in _OF_THE_FACTORS}}
        return arrays_in(
            stored(self.setup, "localization", 1, Measured(original), key, compute, "llc").file("localization.npz")
        )[0]

    def _estimates(
        self, checkpoint: Checkpoint, split: str, label: str, epoch: int
    ) -> tuple[dict[str, AnchoredEstimate], np.ndarray]:
        """Return each layer's estimate, and the mean entropy of the predictions with its standard error."""
        localization = self.localization
        assert localization is not None

        def compute(folder: Path) -> None:
            with terminal.progress(f"anchored LLC, {label}, {split}", 1) as advance:
                anchor = self._anchor(checkpoint, split)
                save_estimates(anchor.estimates(localization, advance), folder / "anchored.npz")
            np.savez(folder / "entropy.npz", anchor.entropy)

        sampler = {name: value for name, value in asdict(self.sampler).items() if name != "memory_gb"}
        key = self._key(split, "estimates") | {"sampler": sampler | {"localization": self.localization}}
        entry = stored(self.setup, "anchored", 1, Measured(checkpoint), key, compute, "llc")
        traces = self.traces[f"{label}/{epoch}/{split}_anchored"] = entry.file("anchored.npz")
        return load_estimates(traces, AnchoredEstimate), arrays_in(entry.file("entropy.npz"))[0]

    def _key(self, split: str, what: str) -> dict[str, Any]:
        rows = llc_rows(self.splits, split, self.job.llc)
        return {"anchored": what, "rows": rows.digest, "with_parts": self.job.anchored.parts}

    def _anchor(self, checkpoint: Checkpoint, split: str) -> Anchor:
        job, model = self.job, self.setup.load_plain(checkpoint)
        whole = whole_target(model, bool(self.setup.inputs.encoder))
        targets = [*block_targets(model), *(part_targets(model) if job.anchored.parts else ())]
        targets = sorted(targets, key=lambda target: int(target.label.partition(".")[0])) or [whole]
        return Anchor(
            model,
            llc_rows(self.splits, split, job.llc),
            targets,
            replace(self.sampler, memory_gb=self.setup.llc_memory_gb),
        )


def _number(at: Measurement, metric: str, value: float) -> Measurement:
    found = replace(at, metric=metric)
    return replace(found, value=float(value)) if math.isfinite(value) else replace(found, health="diverged")
