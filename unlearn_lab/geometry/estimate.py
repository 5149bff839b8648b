"""Computes a Local Learning Coefficient (LLC), its error and its health from the sampler's traces.

w* stands for the checkpoint's weights. `Sampler` explains units and twins.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
from scipy import stats

HEALTH = ("diverged", "descending", "nonlocal", "unconverged", "ok")  # worst first
DIVERGED_RISE = 10.0  # a rise of this many times the loss at w* is divergence; a loss under 1 counts as 1
NONLOCAL_SHARE = 0.25  # a rise of this share of the loss at w*, or of SMALL_LOSS if that is larger, is nonlocal
SMALL_LOSS = 0.1
DESCENT_SHARE = 0.25  # the largest harmless fall, as a share of `value - descent`; or rise, as a share of `value`
DRIFT_SHARE = 0.1  # the largest harmless drift, as a share of the mean of the trace's last third
RAMP_SHARE = 0.05  # the largest harmless gap between the whole trace's mean and its last third's, as the same share
FEWEST_LEVEL_DRAWS = 50  # a shorter trace can look level by chance


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """The LLC is `n_beta * mean(loss(w) - loss(w*))` over the draws after burn-in, each difference on one batch."""

    traces: np.ndarray  # [chains, steps]: each chain's loss; a unit's chains are adjacent
    baseline: np.ndarray  # [units, steps]: the loss at w* on the same batches
    twin: np.ndarray  # [units, steps]: the noiseless chain's loss; [0, steps] if it was not run
    n_beta: float
    burn_in: int

    def __repr__(self) -> str:
        numbers = f"value={self.value:.4g}, stderr={self.stderr:.2g}, descent={self.descent:.4g}"
        return f"Estimate({numbers}, health={self.health!r})"

    @cached_property
    def rise(self) -> np.ndarray:
        """Return how far each unit's mean loss stands above the baseline, as [units, draws]."""
        units, steps = self.baseline.shape
        with np.errstate(invalid="ignore"):
            return (self.traces.reshape(units, -1, steps).mean(1) - self.baseline)[:, self.burn_in :]

    @cached_property
    def diverged(self) -> bool:
        losses = np.concatenate([self.traces, self.twin, self.baseline])
        if not np.isfinite(losses).all():
            return True
        return bool(losses.max() - self.baseline.max() > DIVERGED_RISE * max(abs(self.baseline.mean()), 1.0))

    @property
    def units(self) -> np.ndarray:
        """Return each independent unit's own estimate."""
        return self._per_unit(self.rise)

    @property
    def descent_units(self) -> np.ndarray:
        if len(self.twin) == 0 or self.diverged:
            return np.full(len(self.baseline), np.nan)
        return self._per_unit((self.twin - self.baseline)[:, self.burn_in :])

    @property
    def net_units(self) -> np.ndarray:
        """Return each unit's estimate less its descent. That difference stays positive away from a minimum."""
        return self.units - np.nan_to_num(self.descent_units)

    def _per_unit(self, rise: np.ndarray) -> np.ndarray:
        return np.full(len(rise), np.nan) if self.diverged else self.n_beta * rise.mean(1)

    @property
    def value(self) -> float:
        return float(self.units.mean())

    @property
    def stderr(self) -> float:
        return standard_error(self.units)

    @property
    def descent(self) -> float:
        """Return the part of `value` that a chain with no noise gives too. It is negative if that chain descends."""
        return float(self.descent_units.mean())

    @property
    def dof(self) -> int:
        return len(self.baseline) - 1

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Return the confidence interval of `value`, by Student's t over the units."""
        half = float(stats.t.ppf((1 + level) / 2, self.dof)) * self.stderr
        return self.value - half, self.value + half

    @property
    def health(self) -> str:
        """Return the first of `diverged`, `descending`, `nonlocal` and `unconverged` that applies, or else `ok`."""
        if self.diverged:
            return "diverged"
        if self.value < 0 or -self.descent > DESCENT_SHARE * abs(self.value - self.descent):
            return "descending"
        trace = self.rise.mean(0)
        third = max(len(trace) // 3, 1)
        middle, last = trace[-2 * third : -third].mean(), trace[-third:].mean()
        if last > NONLOCAL_SHARE * max(abs(self.baseline.mean()), SMALL_LOSS):
            return "nonlocal"
        # The slope is carried over the burn-in too: the longer that is, the flatter a steady climb looks after it.
        climbs = abs(last - middle) * self.baseline.shape[1] / len(trace) > DRIFT_SHARE * abs(last)
        has_ramp = abs(trace.mean() - last) > RAMP_SHARE * abs(last)
        return "unconverged" if climbs or has_ramp or self.overheated or len(trace) < FEWEST_LEVEL_DRAWS else "ok"

    @property
    def overheated(self) -> bool:
        """Whether the noise of the batches' gradients raises the loss by itself."""
        return self.descent > DESCENT_SHARE * abs(self.value)


def worst(states: Iterable[str]) -> str:
    return min(states, key=HEALTH.index)


def jackknife(statistic: Callable[[np.ndarray], float], count: int) -> tuple[float, float]:
    """Return a statistic of all `count` units, and its standard error from leaving out one unit at a time.

    Layers and checkpoints share each unit's batches and noise, so a unit is left out of all of them together.
    """
    units = np.arange(count)
    spread = np.var([statistic(np.delete(units, unit)) for unit in units]) if count > 1 else np.nan
    return statistic(units), float(np.sqrt(spread * (count - 1)))


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else float("nan")


def save_estimates(estimates: Mapping[str, Any], path: str | PathLike[str]) -> None:
    arrays: dict[str, Any] = {
        f"{layer}/{field.name}": getattr(estimate, field.name)
        for layer, estimate in estimates.items()
        for field in fields(estimate)
    }
    np.savez(path, **arrays)


def load_estimates(path: str | PathLike[str], kind: Any = Estimate) -> dict[str, Any]:
    """Load the estimates of a stored `traces.npz`, by layer. For an `anchored.npz`, pass `kind=AnchoredEstimate`."""
    with np.load(path, allow_pickle=False) as stored:
        layers = dict.fromkeys(name.partition("/")[0] for name in stored.files)
        names = [field.name for field in fields(kind)]
        return {
            layer: kind(**{name: stored[key][()] for name in names if (key := f"{layer}/{name}") in stored})
            for layer in layers
        }
