"""Computes the signatures (summary numbers) of one job's history of Local Learning Coefficients (LLCs).

Standard errors come from leaving out one unit of chains at a time. `Sampler` explains units.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from unlearn_lab.geometry import signatures
from unlearn_lab.geometry.anchored.estimate import AnchoredEstimate
from unlearn_lab.geometry.estimate import Estimate, jackknife, standard_error, worst

Keep = np.ndarray  # the units to average over
SPLITS = ("forget", "retain")


@dataclass(frozen=True)
class Point:
    """The measurements of one epoch on one split."""

    phase: str
    epoch: int
    loss: float
    estimates: Mapping[str, Any]  # by layer: each an Estimate, or each an AnchoredEstimate


@dataclass(frozen=True)
class Signature:
    metric: str
    at: Point
    split: str | None
    health: str  # the worst among the estimates that it is made from
    value: float
    stderr: float = math.nan
    dof: int | None = None
    layer: str | None = None


@dataclass
class Study:
    """A study collects a job's LLC estimates, and derives the signatures from them.

    `curves[split]` runs from the base through relearning. Only phases that ran to their end belong in it.
    """

    skip_last_block: bool
    curves: dict[str, list[Point]] = field(default_factory=dict)
    anchored: bool = False  # an anchored study has no descent to tell from a change
    whole: bool = True  # False once an epoch's estimates are missing, as when its checkpoint was pruned

    def signatures(self) -> Iterator[Signature]:
        for split, curve in self.curves.items():
            if "all" in curve[0].estimates and len(curve) > 2:
                at = Signature("sensitivity", curve[-1], split, _worst(curve, ["all"]), math.nan)
                yield _jackknife(at, partial(self._sensitivity, split))
            yield from () if self.anchored else self._changes(split)
            if self._block_labels(curve[0]):
                yield from self._of_profiles(split)
        profiled = [split for split, curve in self.curves.items() if self._block_labels(curve[0])]
        if len(profiled) == len(SPLITS) and (unlearned := self._points("forget", "unlearn")):
            used = [
                point for split in SPLITS for phase in ("finetune", "unlearn") for point in self._points(split, phase)
            ]
            health = _worst(used, self._block_labels(used[0]))
            yield _jackknife(Signature("log_gsi", unlearned[-1], None, health, math.nan), self._log_gsi)
        for phase in ("unlearn", "relearn") if "retain" in profiled else ():
            if points := self._points("retain", phase):
                yield from self._fingerprints(points, self._points("retain", "finetune")[-1])

    def ends(self, split: str) -> list[Point]:
        """Return the last point of each phase."""
        return list({point.phase: point for point in self.curves[split]}.values())

    def _changes(self, split: str) -> Iterator[Signature]:
        """Yield the change in the whole model's LLC over each phase.

        Both ends of a phase have the same batches and noise, so their units are compared in pairs.
        """
        for before, after in itertools.pairwise(self.ends(split)):
            *_, whole = after.estimates
            old, new = before.estimates[whole], after.estimates[whole]
            total, descent = new.units - old.units, new.descent_units - old.descent_units
            parts = {"llc_descent_change": descent, "llc_net_change": total - descent} if len(new.twin) else {}
            at = Signature("", after, split, _worst([before, after], [whole]), math.nan, dof=new.dof, layer=whole)
            for metric, units in ({"llc_change": total} | parts).items():
                yield replace(at, metric=metric, value=float(units.mean()), stderr=standard_error(units))

    def _fingerprints(self, points: Sequence[Point], original: Point) -> Iterator[Signature]:
        """Yield the signs of a localized edit: the largest jump, and each block's log ratio to the original's LLC."""
        labels = [label for label in original.estimates if label.isdigit()]
        profile = np.mean([[point.estimates[label].value for label in labels] for point in points], axis=0)
        layer = (signatures.largest_jump(profile) or 0) if np.isfinite(profile).all() else math.nan
        yield Signature("largest_jump", points[-1], "retain", _worst(points, labels), layer)
        for label in labels:
            health = _worst([original, points[-1]], [label])
            at = Signature("llc_log_ratio", points[-1], "retain", health, math.nan, layer=label)
            yield _jackknife(at, partial(_log_ratio, points[-1].estimates[label], original.estimates[label]))

    def _of_profiles(self, split: str) -> Iterator[Signature]:
        labels = self._block_labels(self.curves[split][0])
        for phase in dict.fromkeys(point.phase for point in self.curves[split]):
            points = self._points(split, phase)
            sigma = Signature("sigma", points[-1], split, _worst(points, labels), math.nan)
            yield _jackknife(sigma, partial(self._sigma, split, phase))
            yield replace(sigma, metric="sigma_floor", value=self._sigma_floor(split, phase))
            if phase == "relearn":
                ends = [self._points(split, "finetune")[-1], points[-1]]
                yield _jackknife(replace(sigma, metric="rho", health=_worst(ends, labels)), partial(self._rho, ends))

    def _points(self, split: str, phase: str) -> list[Point]:
        return [point for point in self.curves[split] if point.phase == phase]

    def _block_labels(self, point: Point) -> list[str]:
        labels = [label for label in point.estimates if label.isdigit()]
        return labels[:-1] if self.skip_last_block else labels

    def _units(self, point: Point) -> np.ndarray:
        """Return each unit's estimate for each block, as [blocks, units]."""
        return np.stack([point.estimates[label].units for label in self._block_labels(point)])

    def _sigma(self, split: str, phase: str, keep: Keep) -> float:
        profiles = (self._units(point)[:, keep].mean(1) for point in self._points(split, phase))
        return float(np.mean([signatures.inter_layer_sigma(profile) for profile in profiles]))

    def _sigma_floor(self, split: str, phase: str) -> float:
        """Return the sigma that the chains' noise alone would give to a flat profile.

        Noise that is common to all layers adds nothing to it.
        """
        floors = []
        for units in map(self._units, self._points(split, phase)):
            count = units.shape[1]
            floors.append(math.sqrt((units - units.mean(0)).var(1, ddof=1).mean() / count) if count > 1 else math.nan)
        return float(np.mean(floors))

    def _rho(self, ends: Sequence[Point], keep: Keep) -> float:
        return signatures.rank_stability(*(self._units(point)[:, keep].mean(1) for point in ends))

    def _log_gsi(self, keep: Keep) -> float:
        phases = {"before": "finetune", "after": "unlearn"}
        sigmas = {f"{split}_{when}": self._sigma(split, p, keep) for split in SPLITS for when, p in phases.items()}
        return signatures.log_gsi(**sigmas)

    def _sensitivity(self, split: str, keep: Keep) -> float:
        curve = self.curves[split]
        return signatures.sensitivity([p.estimates["all"].units[keep].mean() for p in curve], [p.loss for p in curve])


def _log_ratio(now: Estimate | AnchoredEstimate, before: Estimate | AnchoredEstimate, keep: Keep) -> float:
    a, b = (float(estimate.net_units[keep].mean()) for estimate in (now, before))
    return math.log(a / b) if a > 0 and b > 0 else math.nan


def _worst(points: Sequence[Point], labels: Sequence[str]) -> str:
    return worst(point.estimates[label].health for point in points for label in labels)


def _jackknife(signature: Signature, statistic: Callable[[Keep], float]) -> Signature:
    dof = next(iter(signature.at.estimates.values())).dof
    value, stderr = jackknife(statistic, dof + 1)
    return replace(signature, value=value, stderr=stderr, dof=dof)
