"""The signatures of one job's LLC history, with standard errors from leaving out one unit of chains at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from unlearn_lab.geometry import signatures
from unlearn_lab.geometry.estimate import Estimate

Keep = np.ndarray  # the units to average over
SPLITS = ("forget", "retain")


@dataclass(frozen=True)
class Point:
    """The measurements of one epoch on one split."""

    phase: str
    epoch: int
    loss: float
    estimates: Mapping[str, Estimate]  # by layer


@dataclass(frozen=True)
class Signature:
    metric: str
    at: Point
    split: str | None
    value: float
    stderr: float = math.nan
    dof: int | None = None


@dataclass
class Study:
    """`curves[split]` runs from the base through relearning. Only phases that ran to their end belong in it."""

    skip_last_block: bool
    curves: dict[str, list[Point]] = field(default_factory=dict)

    def signatures(self) -> Iterator[Signature]:
        for split, curve in self.curves.items():
            for phase in dict.fromkeys(point.phase for point in curve):
                if self._block_labels(curve[0]):
                    end = self._points(split, phase)[-1]
                    yield self._jackknife("sigma", end, split, partial(self._sigma, split, phase))
                    yield Signature("sigma_floor", end, split, self._sigma_floor(split, phase))
            if "all" in curve[0].estimates and len(curve) > 2:
                yield self._jackknife("sensitivity", curve[-1], split, partial(self._sensitivity, split))
            if self._block_labels(curve[0]) and (relearned := self._points(split, "relearn")):
                yield self._jackknife("rho", relearned[-1], split, partial(self._rho, split))
        if not all(split in self.curves and self._block_labels(self.curves[split][0]) for split in SPLITS):
            return
        if unlearned := self._points("forget", "unlearn"):
            yield self._jackknife("log_gsi", unlearned[-1], None, self._log_gsi)
        if relearned := self._points("retain", "relearn"):
            profile = np.mean([[e.value for label, e in p.estimates.items() if label.isdigit()] for p in relearned], 0)
            layer = (signatures.largest_jump(profile) or 0) if np.isfinite(profile).all() else math.nan
            yield Signature("largest_jump", relearned[-1], "retain", layer)

    def _points(self, split: str, phase: str) -> list[Point]:
        return [point for point in self.curves[split] if point.phase == phase]

    def _block_labels(self, point: Point) -> list[str]:
        labels = [label for label in point.estimates if label.isdigit()]
        return labels[:-1] if self.skip_last_block else labels

    def _units(self, point: Point) -> np.ndarray:
        """[blocks, units]."""
        return np.stack([point.estimates[label].units for label in self._block_labels(point)])

    def _sigma(self, split: str, phase: str, keep: Keep) -> float:
        profiles = (self._units(point)[:, keep].mean(1) for point in self._points(split, phase))
        return float(np.mean([signatures.inter_layer_sigma(profile) for profile in profiles]))

    def _sigma_floor(self, split: str, phase: str) -> float:
        """The sigma that the chains' noise alone would give to a flat profile. Noise common to all layers adds none."""
        floors = []
        for units in map(self._units, self._points(split, phase)):
            count = units.shape[1]
            floors.append(math.sqrt((units - units.mean(0)).var(1, ddof=1).mean() / count) if count > 1 else math.nan)
        return float(np.mean(floors))

    def _rho(self, split: str, keep: Keep) -> float:
        ends = (self._points(split, phase)[-1] for phase in ("finetune", "relearn"))
        return signatures.rank_stability(*(self._units(point)[:, keep].mean(1) for point in ends))

    def _log_gsi(self, keep: Keep) -> float:
        phases = {"before": "finetune", "after": "unlearn"}
        sigmas = {f"{split}_{when}": self._sigma(split, p, keep) for split in SPLITS for when, p in phases.items()}
        return signatures.log_gsi(**sigmas)

    def _sensitivity(self, split: str, keep: Keep) -> float:
        curve = self.curves[split]
        return signatures.sensitivity([p.estimates["all"].units[keep].mean() for p in curve], [p.loss for p in curve])

    @staticmethod
    def _jackknife(metric: str, at: Point, split: str | None, statistic: Callable[[Keep], float]) -> Signature:
        """Layers and epochs share each unit's batches and noise, so a unit is left out of all of them together."""
        units = np.arange(len(next(iter(at.estimates.values())).units))
        if len(units) == 1:
            return Signature(metric, at, split, statistic(units), dof=0)
        left_out = np.array([statistic(np.delete(units, unit)) for unit in units])
        return Signature(
            metric, at, split, statistic(units), math.sqrt(left_out.var() * (len(units) - 1)), len(units) - 1
        )
