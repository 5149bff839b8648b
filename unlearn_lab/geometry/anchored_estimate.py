"""An anchored LLC, its error, its health and the step that its chains can bear, as pure functions of their traces."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from unlearn_lab.geometry.estimate import standard_error

# In the chain's own time, a step of 1 is one radian of a swing whose curvature the Fisher matrix predicts.
SETTLING, SHORTEST = 3.0, 6.0  # the least of that time that is left out as burn-in, and that is kept
# The squared step times the curvature, in which that of K counts double, since it changes from place to place. The
# chain is exact for any quadratic up to 4, and then explodes.
STIFFEST = 1.5
SHARPEST = 2.5  # the squared step times the curvature of K at any one draw
HOTTEST = 0.1  # the bound on the share of the value that comes from the noise of the batches
ROUGHEST = 0.1  # the largest standard error of an estimate that is ok, as a share of the value
TOLERANCE = 0.05  # the share of the value up to which a drift, or a mean of the control variate, is harmless
FARTHEST = 1.0  # nats: a mean divergence at which the chain's predictions have little to do with the checkpoint's


@dataclass(frozen=True, eq=False, repr=False)
class AnchoredEstimate:
    """The traces are [chains, steps], since the step was last shortened. In the chain's coordinates z, `f` is the
    gradient of `n_beta * K` on one batch, where K is the divergence from the checkpoint."""

    energy: np.ndarray  # n_beta * K
    control: np.ndarray  # has a mean of zero, and is the energy less its mean if the closed form is exact
    pull: np.ndarray  # z . f
    force: np.ndarray  # f . f
    echo: np.ndarray  # [2, checks]: at one z and on two batches, the product of the two f, and their mean square
    steps: np.ndarray  # [steps]: their sizes, which never fall
    friction: float  # the rate at which the momentum is renewed
    quadratic: float  # the closed form
    n_beta: float
    localization: float
    rounding: float  # the error of the energy that is the same in every step
    independent: bool = False  # whether each z was drawn afresh from the closed form's Gaussian, and f was not taken
    doubted: bool = (
        False  # whether the step later proved too long, or rows that hold the curvature may have been missed
    )

    def __repr__(self) -> str:
        return f"AnchoredEstimate(value={self.value:.4g}, stderr={self.stderr:.2g}, health={self.health!r})"

    @cached_property
    def burn_in(self) -> int:
        count, settled = len(self.steps), int(np.searchsorted(self.steps.cumsum(), SETTLING)) + 1
        return 0 if self.independent else min(max(settled, count // 6), count // 2)

    @cached_property
    def diverged(self) -> bool:
        return not np.isfinite([self.energy, self.control, self.pull, self.force]).all()

    @cached_property
    def draws(self) -> np.ndarray:
        """[chains, draws]: the energy after burn-in, less the part of it that the control variate explains."""
        energy, control = self.energy[:, self.burn_in :], self.control[:, self.burn_in :]
        if self.diverged:
            return np.full_like(energy, np.nan)
        if not abs(control.mean()) < 3 * error_of_mean(control):
            return energy
        slope = np.mean((energy - energy.mean()) * control) / control.var()
        return energy - np.clip(slope, 0, 1) * control

    @property
    def units(self) -> np.ndarray:
        """Each chain's own estimate. A divergence is never negative, so only rounding or noise could make that so."""
        return self.draws.mean(1).clip(min=0)

    @property
    def net_units(self) -> np.ndarray:
        """For ratios. There is no descent to take off, but a value near its rounding error has no ratio."""
        return np.where(self.rounding <= ROUGHEST * self.value, self.units, np.nan)

    @property
    def value(self) -> float:
        return float(self.units.mean())

    @cached_property
    def stderr(self) -> float:
        return math.hypot(error_of_mean(self.draws), self.rounding, self.bias)

    @property
    def dof(self) -> int:
        return len(self.energy) - 1

    @cached_property
    def bias(self) -> float:
        """A bound for independent draws. The posterior is their Gaussian times `exp(control - energy)`, so to first
        order the two means differ by the covariance of the energy with that exponent."""
        if not self.independent:
            return 0.0
        return math.inf if self.diverged else float(self.energy.std() * (self.energy - self.control).std())

    @cached_property
    def curvature(self) -> float:
        """Of `n_beta * K` on a batch, in the directions that make the energy: `f . f / z . f`."""
        if self.diverged:
            return math.inf
        energy, pull, force = (trace[:, self.burn_in :].mean() for trace in (self.energy, self.pull, self.force))
        return float(force / max(pull, energy, self.rounding, 1e-300))

    @cached_property
    def strain(self) -> float:
        """The step over the longest that these traces allow.

        The share of the curvature that a second batch repeats belongs to the posterior, and limits the step. The rest
        is the batches' noise, which heats the chain.
        """
        if self.diverged:
            return math.inf
        curvature, step = self.curvature, float(self.steps[-1])
        shared = float(np.clip(self.echo[0].sum() / max(self.echo[1].sum(), 1e-300), 0, 1))
        heat = (1 - shared) * curvature * min(shared * curvature, 1) * step**2 / -math.expm1(-2 * self.friction * step)
        pull = np.maximum(self.pull, max(self.pull.mean(), self.energy.mean(), self.rounding, 1e-300))
        peak = float((self.force / pull)[:, self.burn_in :].max()) if shared == 1 else 0  # a batch's peaks are noise
        return max(step * math.sqrt(max((1 + 2 * shared * curvature) / STIFFEST, peak / SHARPEST)), heat / HOTTEST)

    @property
    def long_enough(self) -> bool:
        settled = self.independent or self.steps[: self.burn_in].sum() >= SETTLING
        return bool(settled and self.steps[self.burn_in :].sum() >= SHORTEST)

    @cached_property
    def imbalance(self) -> float:
        """The control variate's mean, where that is not the zero which it must be under the posterior.

        It is positive where the chains have settled too far out, as after a step into a steep wall. It is negative
        where they have yet to spread along directions that are flatter than the Fisher matrix says.
        """
        control = self.control[:, self.burn_in :]
        return 0.0 if self.diverged or not self.long_enough or self._is_zero(control) else float(control.mean())

    @cached_property
    def health(self) -> str:
        """`diverged`, `nonlocal` or `unconverged`, the first that holds; else `ok`."""
        if self.diverged:
            return "diverged"
        if self.value > FARTHEST * self.n_beta:
            return "nonlocal"
        half = self.draws.shape[1] // 2
        settled = (
            self.long_enough and not self.imbalance and self._is_zero(self.draws[:, -half:] - self.draws[:, :half])
        )
        return "ok" if settled and not self.doubted and self.strain <= 1 and self.within(ROUGHEST) else "unconverged"

    def within(self, precision: float) -> bool:
        """Whether the error is at most this share of the value, or as small as rounding lets it be."""
        return self.stderr <= max(precision * self.value, 2 * self.rounding)

    def _is_zero(self, trace: np.ndarray) -> bool:
        scale = TOLERANCE * self.energy[:, self.burn_in :].mean()
        return bool(abs(trace.mean()) <= max(3 * error_of_mean(trace), scale, self.rounding))


def error_of_mean(trace: np.ndarray) -> float:
    """Of [chains, draws]: the larger of the error between the chains, and that from their autocorrelation (Geyer)."""
    draws = trace.shape[1]
    power = np.abs(np.fft.rfft(trace - trace.mean(), 2 * draws)) ** 2
    covariances = np.fft.irfft(power.mean(0))[: draws // 2 * 2] / draws
    pairs = covariances.reshape(-1, 2).sum(1)
    variance = max(2 * pairs[np.logical_and.accumulate(pairs > 0)].sum() - trace.var(), trace.var())
    return max(math.sqrt(variance / (trace.size - 1)), standard_error(trace.mean(1)))
