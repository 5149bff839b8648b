"""Compares the unlearned model with the original and the retrained models, as result rows."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unlearn_lab.evaluation.compare import js_divergence, weight_gaps
from unlearn_lab.geometry.estimate import Estimate, jackknife, worst
from unlearn_lab.job.splits import Splits
from unlearn_lab.measure.measurer import Measurer, Moment
from unlearn_lab.measure.stored import Measured, stored
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.results.table import Measurement
from unlearn_lab.store.files import write_json

_GAPS = {"js_divergence": "gap", "llc_distance": "llc_gap"}


class Distance(NamedTuple):
    value: float
    stderr: float = math.nan
    health: str | None = None
    dof: int | None = None


Distances = dict[tuple[str, str | None, str | None], Distance]  # by metric, split and layer


class Comparison(Measurer):
    """Measures a checkpoint's distance to the retrained models, beside two baselines.

    `do_nothing` is the original's distance to them, which unlearning has to beat. `floor` is their distance to each
    other, which is the noise of retraining.
    """

    original: Moment | None = None

    def references(self, original: Moment, retrained: Sequence[Moment]) -> Iterator[Measurement]:
        """Yield the original's distance to each retrained model, and each one's mean distance to the others."""
        self.original, self.retrained = original, retrained
        self.do_nothing = [self._between(original, other) for other in retrained]
        pairs = itertools.combinations(range(len(retrained)), 2)
        self.floor = {(i, j): self._between(retrained[i], retrained[j]) for i, j in pairs}
        for i, (other, distances) in enumerate(zip(self.retrained, self.do_nothing, strict=True)):
            yield from _rows(replace(self.original.at, against="retrained", repeat=other.at.repeat), distances)
            to_the_rest = _mean([found for pair, found in self.floor.items() if i in pair])
            yield from _rows(replace(other.at, against="retrained"), to_the_rest)

    def epoch(self, moment: Moment) -> Iterator[Measurement]:
        with moment.unless_pruned():
            yield from list(self._compared(moment, self.original)) if self.original else ()

    def _compared(self, changed: Moment, original: Moment) -> Iterator[Measurement]:
        yield from _rows(replace(changed.at, against="original"), self._between(changed, original))
        to_retrained = [self._between(changed, other) for other in self.retrained]
        at = replace(changed.at, against="retrained")
        for other, distances in zip(self.retrained, to_retrained, strict=True):
            yield from _rows(replace(at, repeat=other.at.repeat), distances)
        means = {
            "": _mean(to_retrained),
            "_do_nothing": _mean(self.do_nothing),
            "_floor": _mean([*self.floor.values()]),
        }
        for suffix, mean in means.items():
            for (metric, split, layer), found in mean.items():
                if metric in _GAPS and (metric, split, layer) in means[""]:
                    yield from _rows(at, {(_GAPS[metric] + suffix, split, layer): found})

    def _between(self, a: Moment, b: Moment) -> Distances:
        found = measure_distances(self.splits, a.end.checkpoint, b.end.checkpoint)
        distances: Distances = {("js_divergence", split, None): Distance(*pair) for split, pair in found["js"].items()}
        for kind in ("cosine", "distance"):
            distances |= {(f"weight_{kind}", None, layer): Distance(value) for layer, value in found[kind].items()}
        for split in (split for split in a.llc if split in b.llc):
            distances["llc_distance", split, None] = _profile_distance(a.llc[split], b.llc[split])
        return distances


def measure_distances(splits: Splits, a: Checkpoint, b: Checkpoint) -> dict[str, Any]:
    """Measure how far apart two checkpoints are.

    `js` has the Jensen-Shannon divergence of their predictions and its standard error, by split. `cosine` and
    `distance` compare their weights, by layer.
    """
    setup, task, most = splits.setup, splits.inputs.task.sharing(), splits.setup.job.evaluation.max_compared_targets
    samples = {split: splits.sample(split, most) for split in ("forget", "test") if splits.has(split)}

    def compute(folder: Path) -> None:
        one, other = setup.load_pair(a, b)
        js = {split: js_divergence(one, other, task, rows) for split, rows in samples.items()}
        write_json(folder / "distances.json", {"js": js} | weight_gaps(one, other))

    digests = {split: rows.digest for split, rows in samples.items()}
    key = {"other": b.digest, "rows": digests}
    return stored(setup, "distances", 1, Measured(a), key, compute).json("distances.json")


def _profile_distance(a: Mapping[str, Estimate], b: Mapping[str, Estimate]) -> Distance:
    layers = [layer for layer in a if layer != "all"]
    steps = np.stack([a[layer].units - b[layer].units for layer in layers])
    value, stderr = jackknife(lambda keep: math.sqrt(np.square(steps[:, keep].mean(1)).mean()), steps.shape[1])
    health = worst(profile[layer].health for profile in (a, b) for layer in layers)
    return Distance(value, stderr, health, steps.shape[1] - 1)


def _mean(many: Sequence[Distances]) -> Distances:
    """Average the distances. All are measured on the same rows, so their errors are averaged too, and do not shrink."""

    def mean(found: Sequence[Distance]) -> Distance:
        values, errors, states, dofs = zip(*found, strict=True)
        return Distance(float(np.mean(values)), float(np.mean(errors)), states[0] and worst(states), dofs[0])

    return {key: mean([one[key] for one in many]) for key in (many[0] if many else ())}


def _rows(at: Measurement, distances: Distances) -> Iterator[Measurement]:
    for (metric, split, layer), found in distances.items():
        found = found if math.isfinite(found.value) else Distance(math.nan, health="diverged")
        yield replace(at, metric=metric, split=split, layer=layer, **found._asdict())
