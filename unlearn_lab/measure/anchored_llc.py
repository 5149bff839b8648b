"""Estimates the anchored Local Learning Coefficients (LLCs) of a job's checkpoints, as result rows.

All checkpoints share one localization, which is the strength of the chains' pull back to the checkpoint.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab import terminal
from unlearn_lab.errors import notify
from unlearn_lab.geometry.anchored.estimate import AnchoredEstimate
from unlearn_lab.geometry.anchored.profile import Anchor, slopes_of, whole_chains_fit
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler
from unlearn_lab.geometry.anchored.targets import part_targets
from unlearn_lab.geometry.estimate import load_estimates, save_estimates
from unlearn_lab.geometry.sgld.profile import block_targets, whole_target
from unlearn_lab.geometry.study import Point, Study
from unlearn_lab.job.splits import Splits
from unlearn_lab.measure.llc import llc_rows, signature_rows
from unlearn_lab.measure.measurer import Measurer, Moment
from unlearn_lab.measure.stored import Measured, stored
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.results.table import ANCHORED, Measurement, scaled
from unlearn_lab.store.entries import Entry
from unlearn_lab.store.files import arrays_in

# The fields of the sampler that the localization depends on.
_OF_THE_FACTORS = ("n_beta", "seed", "batch_tokens", "factor_tokens", "scored_tokens", "chains")


class AnchoredLLC(Measurer):
    """`localization` is None until the original is trained, and NaN if none suits it. Earlier epochs wait for it."""

    def __init__(self, splits: Splits) -> None:
        super().__init__(splits)
        self.sampler, self.localization = self.job.anchored.sampler(self.job.llc.seed), self.job.anchored.localization
        self.study = Study(self.job.llc.skip_last_block, anchored=True)
        self.waiting: list[Moment] = []
        self.anchors: dict[tuple[str, str], Anchor] = {}  # the original's, once they have given the localization

    def epoch(self, moment: Moment) -> Iterator[Measurement]:
        self.waiting += [moment] * moment.is_due(self.job.anchored_when)
        if self.waiting and self.localization is None and moment.at.phase == "finetune" and moment.end.last:
            self._choose_localization(moment.end.checkpoint)
        while self.waiting and self.localization is not None:
            due, whole, self.study.whole = self.waiting.pop(0), self.study.whole, False
            with due.unless_pruned():
                yield from list(self._rows(due))
                self.study.whole = whole
        self.anchors.clear()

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

    def _rows(self, moment: Moment) -> Iterator[Measurement]:
        assert self.localization is not None
        for split in () if math.isnan(self.localization) else self.job.llc.splits:
            here, scales = replace(moment.at, split=split), self.job.anchored.scales if moment.end.last else ()
            anchor = cache(partial(self._anchor, moment.end.checkpoint, split))
            entries = {scale: self._entry(moment, split, scale, anchor) for scale in sorted({1, *scales}, reverse=True)}
            found = {
                scale: load_estimates(own.file("anchored.npz"), AnchoredEstimate) for scale, own in entries.items()
            }
            slopes = slopes_of(found)
            for scale, estimates in found.items():
                for layer, own in estimates.items():
                    row = replace(here, layer=layer, n_beta=float(own.n_beta), health=own.health)
                    yield replace(
                        row, metric=scaled("llc_anchored", scale), value=own.value, stderr=own.stderr, dof=own.dof
                    )
                    if scale == 1:
                        yield _number(row, "llc_quadratic", own.quadratic)
                    else:
                        slope, error, health = slopes[scale, layer]
                        yield replace(row, metric=scaled("llc_slope", scale), value=slope, stderr=error, health=health)
            entropy, error = arrays_in(entries[1].file("entropy.npz"))[0]
            yield _number(replace(here, stderr=float(error)), "anchored_entropy", entropy)
            yield _number(here, "anchored_localization", self.localization)
            if here.phase != "retrain":
                losses = [row.value for row in moment.rows if (row.metric, row.split) == ("loss", split)]
                point = Point(here.phase, here.epoch, next(iter(losses), math.nan), found[1])
                self.study.curves.setdefault(split, []).append(point)

    def _localization(self, original: Checkpoint, split: str) -> np.ndarray:
        def compute(folder: Path) -> None:
            anchor = self._anchor(original, split)
            np.savez(folder / "localization.npz", anchor.localization())
            self.anchors |= {} if self.setup.inputs.large else {(original.digest, split): anchor}

        key = self._key(split, "localization") | {"sampler": {n: getattr(self.sampler, n) for n in _OF_THE_FACTORS}}
        entry = stored(self.setup, "localization", 1, Measured(original), key, compute, "llc")
        return arrays_in(entry.file("localization.npz"))[0]

    def _entry(self, moment: Moment, split: str, scale: float, anchor: Callable[[], Anchor]) -> Entry:
        """Return the entry with each layer's estimate at this scale, and with the entropy of the predictions."""
        localization = self.localization
        assert localization is not None

        def compute(folder: Path) -> None:
            with terminal.progress(f"anchored LLC, {moment.label}, {split}", 1) as advance:
                save_estimates(anchor().estimates(localization, scale, advance), folder / "anchored.npz")
            np.savez(folder / "entropy.npz", anchor().entropy)

        sampler = {name: value for name, value in asdict(self.sampler).items() if name != "memory_gb"}
        key = self._key(split, "estimates") | {"sampler": sampler | {"localization": localization, "scale": scale}}
        key["whole_chains"] = whole_chains_fit(self.setup.inputs.base.template, self._bounded())
        entry = stored(self.setup, "anchored", 1, Measured(moment.end.checkpoint), key, compute, "llc")
        self.traces[f"{moment.label}/{moment.at.epoch}/{scaled(split + ANCHORED, scale)}"] = entry.file("anchored.npz")
        return entry

    def _key(self, split: str, what: str) -> dict[str, Any]:
        rows = llc_rows(self.splits, split, self.job.llc)
        return {"anchored": what, "rows": rows.digest, "with_parts": self.job.anchored.parts}

    def _anchor(self, checkpoint: Checkpoint, split: str) -> Anchor:
        if kept := self.anchors.pop((checkpoint.digest, split), None):
            return kept
        model, parts = self.setup.load_plain(checkpoint), self.job.anchored.parts
        targets = [*block_targets(model), *(part_targets(model, parts) if parts else ())]
        targets = sorted(targets, key=lambda target: int(target.label.partition(".")[0]))
        targets.append(whole_target(model, bool(self.setup.inputs.encoder)))
        return Anchor(model, llc_rows(self.splits, split, self.job.llc), targets, self._bounded())

    def _bounded(self) -> AnchoredSampler:
        return replace(self.sampler, memory_gb=self.setup.llc_memory_gb)


def _number(at: Measurement, metric: str, value: float) -> Measurement:
    found = replace(at, metric=metric)
    return replace(found, value=float(value)) if math.isfinite(value) else replace(found, health="diverged")
