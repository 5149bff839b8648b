"""Computes an anchored Local Learning Coefficient (LLC), its error and its health from the chains' traces."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from unlearn_lab.geometry.estimate import standard_error

# A chain's time is the sum of its step sizes. One unit is one radian of the oscillation that the Fisher matrix
# predicts.
SETTLING, SHORTEST = 3.5, 6.0  # the least time that must be left out as burn-in, and the least that must be kept
# The limit on the squared step times the mean curvature. The curvature of the divergence K counts double, since it
# changes from place to place, and five times where it is above the Fisher matrix's. On a quadratic, the chain is
# exact while this product is under 4, and then explodes.
STIFFEST = 1.5
SHARPEST = 2.5  # the limit on the squared step times the curvature of K at any one draw
HOTTEST = 0.08  # the bound on the share of the value that comes from the noise of the batches
ROUGHEST = 0.1  # the largest standard error of an estimate that is ok, as a share of the value
TOLERANCE = 0.05  # the share of the value up to which a drift, or a mean of the control variate, is harmless
FARTHEST = 1.0  # beyond this mean divergence, in nats, the chain's predictions have little to do with the checkpoint's


@dataclass(frozen=True, eq=False, repr=False)
class AnchoredEstimate:
    """An estimate holds the traces of one target's chains, and derives the anchored LLC from them.

    Each trace is [chains, steps], and starts where the step last proved far too long. K is the divergence from the
    checkpoint, z is a chain's position in its own coordinates, and f is the gradient in z of `n_beta * K` on one batch.
    """

    energy: np.ndarray  # n_beta * K
    control: np.ndarray  # a control variate: its mean is 0, and it is `energy - mean(energy)` if `quadratic` is exact
    pull: np.ndarray  # z . f
    force: np.ndarray  # f . f
    echo: np.ndarray  # [2, checks]: `f1 . f2` and `(f1 . f1 + f2 . f2) / 2`, for the f of two batches at one z
    steps: np.ndarray  # [steps]: the step sizes
    friction: float  # the rate at which the momentum is renewed
    quadratic: float  # the closed form: the LLC if K were the quadratic that the Fisher matrix gives
    n_beta: float
    localization: float
    rounding: float  # the energy's rounding error, which is the same in every step and so does not average away
    independent: bool = False  # whether the energies come from `sharp`, where each is one batch's estimate
    doubted: bool = False  # whether the step later proved too long, or rows of high curvature may have been missed
    bias: float = 0.0  # a bound on the bias of a sharp estimate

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
        """Return the energy after burn-in, less the part that the control variate explains, as [chains, draws]."""
        energy, control = self.energy[:, self.burn_in :], self.control[:, self.burn_in :]
        if self.diverged:
            return np.full_like(energy, np.nan)
        if not abs(control.mean()) < 3 * error_of_mean(control):
            return energy
        slope = np.mean((energy - energy.mean()) * control) / control.var()
        return energy - np.clip(slope, 0, 1) * control

    @property
    def units(self) -> np.ndarray:
        """Return each chain's own estimate, clipped at 0: only rounding or noise can make a divergence negative."""
        return self.draws.mean(1).clip(min=0)

    @property
    def net_units(self) -> np.ndarray:
        """Return `units` for use in a ratio, or NaNs if the value is too near its rounding error to give one.

        Unlike `Estimate.net_units`, this has no descent to subtract.
        """
        return np.where(self.rounding <= ROUGHEST * self.value, self.units, np.nan)

    @property
    def value(self) -> float:
        return float(self.units.mean())

    @cached_property
    def stderr(self) -> float:
        error = standard_error(self.draws.ravel()) if self.independent else error_of_mean(self.draws)
        return math.hypot(error, self.rounding, self.bias)

    @property
    def dof(self) -> int:
        return len(self.energy) - 1

    @cached_property
    def curvature(self) -> float:
        """Estimate a batch's curvature of `n_beta * K`, in the directions that make the energy: `f . f / z . f`."""
        if self.diverged:
            return math.inf
        energy, pull, force = (trace[:, self.burn_in :].mean() for trace in (self.energy, self.pull, self.force))
        return float(force / max(pull, energy, self.rounding, 1e-300))

    @cached_property
    def shared(self) -> float:
        """Return the share of the curvature that a second batch repeats. The rest is the batches' noise."""
        return float(np.clip(self.echo[0].sum() / max(self.echo[1].sum(), 1e-300), 0, 1))

    def stiffness(self, steps: np.ndarray) -> float:
        """Divide these sizes of the steps after burn-in by the longest that the posterior's curvature allows."""
        curvature = self.shared * self.curvature
        pull = np.maximum(self.pull, max(self.pull.mean(), self.energy.mean(), self.rounding, 1e-300))
        peaks = (self.force / pull)[:, self.burn_in :] * steps**2 * (self.shared == 1)  # a batch's peaks are noise
        usual = np.mean(steps**2) * (1 + 2 * curvature + 3 * max(curvature - 1, 0))
        return math.sqrt(max(usual / STIFFEST, np.quantile(peaks, 0.99) / SHARPEST))

    def heat(self, step: float) -> float:
        """Divide the share by which the batches' noise spreads the draws too far, at this step size, by its bound."""
        noise = (1 - self.shared) * self.curvature * min(self.shared * self.curvature, 1)
        return noise * step**2 / -math.expm1(-2 * self.friction * step) / HOTTEST

    @cached_property
    def strain(self) -> float:
        """Return the step size divided by the longest that these traces allow, so that above 1 it is too long."""
        steps = self.steps[self.burn_in :]
        return math.inf if self.diverged else max(self.stiffness(steps), self.heat(float(steps.mean())))

    @property
    def long_enough(self) -> bool:
        return bool(self.steps[: self.burn_in].sum() >= SETTLING and self.steps[self.burn_in :].sum() >= SHORTEST)

    @cached_property
    def imbalance(self) -> float:
        """Return the control variate's mean if it differs from 0, its value under the posterior; else return 0.

        It is positive where the chains have settled too far out, as after a step into a steep wall. It is negative
        where they have yet to spread along directions that are flatter than the Fisher matrix says.
        """
        control = self.control[:, self.burn_in :]
        return 0.0 if self.diverged or not self.long_enough or self._is_zero(control) else float(control.mean())

    @cached_property
    def health(self) -> str:
        """Return the first of `diverged`, `nonlocal` and `unconverged` that applies, or else `ok`."""
        if self.diverged:
            return "diverged"
        if self.value > FARTHEST * self.n_beta and not self.independent:
            return "nonlocal"
        half = self.draws.shape[1] // 2
        settled = self.independent or (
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
    """Return the standard error of the mean of a [chains, draws] trace.

    It is the larger of two estimates: from the spread between the chains, and from their autocorrelation (Geyer).
    """
    draws = trace.shape[1]
    power = np.abs(np.fft.rfft(trace - trace.mean(), 2 * draws)) ** 2
    covariances = np.fft.irfft(power.mean(0))[: draws // 2 * 2] / draws
    pairs = covariances.reshape(-1, 2).sum(1)
    variance = max(2 * pairs[np.logical_and.accumulate(pairs > 0)].sum() - trace.var(), trace.var())
    return max(math.sqrt(variance / (trace.size - 1)), standard_error(trace.mean(1)))
