"""Preconditioned Langevin chains that sample the anchored posterior, `exp(-n_beta K(w) - localization |w - w*|^2 / 2)`.

K is the divergence of the predictions from those of the checkpoint w*. With F the Fisher matrix as `curvature.ekfac`
approximates it, the weights are `w = w* + S z` for `S = (n_beta F + localization)^(-1/2)`. If K were the quadratic that
F gives, z would be standard normal. The chain has momentum, and takes steps of the BAOAB integrator (Leimkuhler and
Matthews 2013). Those sample any Gaussian exactly at any stable step, so an error in F costs time and no accuracy.

Where `n_beta K` is small, z is nearly standard normal, so each z is drawn afresh, which needs no gradient and no
burn-in. The draws themselves give a bound on the bias of that. If the bound proves too large, the chain takes over.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot

from unlearn_lab.curvature.ekfac import Fisher
from unlearn_lab.geometry.anchored.estimate import AnchoredEstimate
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler
from unlearn_lab.geometry.shared_forward import Chain, Target

Some = int | slice  # one chain, or all of them as a stack
FIRST_STEP, FIRST_FRICTION, LEAST_FRICTION = 1.0, 1.5, 0.05
_SMALL = 5.0  # independent draws are tried where `quadratic_llc` is at most this many times the precision
_BIASED = 0.7  # the share of the wanted error that the bias of independent draws may take
# A shortened step is `_MARGIN` times the longest allowed, but at least the old step over `_SHARPEST_CUT`.
_MARGIN, _SHARPEST_CUT = 0.75, 4.0
_GENTLE = 0.25  # a curvature up to this is safe at any step, however much of it is noise, so it needs no second batch
_EXPLODED = 2.0  # from this `AnchoredEstimate.strain` on, the chains start again from the checkpoint


def quadratic_llc(eigenvalues: Tensor, n_beta: float, localization: float) -> float:
    """Return the closed form, `sum(n_beta h / (n_beta h + localization)) / 2` over the Fisher eigenvalues h."""
    return float((eigenvalues / (eigenvalues + localization / n_beta)).sum()) / 2


class Walkers:
    """The chains of one target. Their positions and momenta are flat vectors in the Fisher matrix's eigenbasis."""

    def __init__(
        self,
        target: Target,
        fisher: Fisher,
        centre: Mapping[str, Tensor],
        sampler: AnchoredSampler,
        localization: float,
    ) -> None:
        self.target, self.fisher, self.centre, self.sampler = target, fisher, centre, sampler
        stiffness, self.localization = sampler.n_beta * fisher.eigenvalues, localization
        self.scale, self.share = (stiffness + localization).rsqrt(), stiffness / (stiffness + localization)
        self.quadratic = float(self.share.sum()) / 2
        self.independent = self.quadratic <= _SMALL * sampler.precision
        self.echoing = not self.independent  # whether the gradient on a second batch is wanted at the end of a round
        self.step, self.ceiling, self.friction = FIRST_STEP, FIRST_STEP, FIRST_FRICTION
        self.state: Tensor | None = None  # [2, chains, parameters]: the positions and the momenta
        self.longest: AnchoredEstimate | None = None  # the longest run so far whose step then seemed short enough
        self.steps: list[float] = []
        self.draws: list[Tensor] = []
        self.echoes: list[Tensor] = []

    def weights(self, chains: Some, noise: Tensor) -> Chain:
        moves = self.fisher.restore(self.scale * (noise if self.state is None else self.state[0, chains]))
        weights = {name: (self.centre[name] + move).requires_grad_(not self.independent) for name, move in moves}
        return Chain(self.target, 1, weights)

    def force(self, chain: Chain, stack: Sequence[int]) -> Tensor | None:
        """Return the gradient of `n_beta * K` in z, and clear the weights' gradients. Independent draws have none."""
        if self.independent:
            return None
        gradients = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in chain.weights.items()}
        for weight in chain.weights.values():
            weight.grad = None
        return self.fisher.rotate(gradients, stack).mul_(self.scale).mul_(self.sampler.n_beta)

    def advance(self, chains: Some, divergence: Tensor, force: Tensor | None, noise: Tensor) -> None:
        """Record a draw at the chains' present positions, then move them by one step."""
        energy = self.sampler.n_beta * divergence.to(noise.dtype).to(noise.device)
        if force is None or self.state is None:
            gradient, z, pull, square = noise, noise, torch.zeros_like(energy), torch.zeros_like(energy)
        else:
            z = self.state[0, chains]
            pull, square = vecdot(z, force), vecdot(force, force)
            gradient = force.addcmul_(self.scale * z, self.scale, value=self.localization)
        control = (z * gradient) @ self.share / 2 - self.quadratic  # Stein's identity gives it a mean of zero
        self.draws.append(torch.stack([energy, control, pull, square], -1).view(-1, 4))
        if self.state is not None:
            momentum, kept = self.state[1, chains], math.exp(-self.friction * self.step)
            z.add_(momentum.sub_(gradient, alpha=self.step), alpha=self.step / 2)
            z.add_(momentum.mul_(kept).add_(noise, alpha=math.sqrt(1 - kept**2)), alpha=self.step / 2)

    def estimate(self, rounding: float) -> AnchoredEstimate:
        traces = torch.cat(self.draws).view(-1, self.sampler.chains, 4).permute(2, 1, 0).cpu().double().numpy()
        echo = torch.stack(self.echoes, 1).cpu().double().numpy() if self.echoes else np.ones((2, 1))
        energy, control, pull, force = traces
        n_beta, steps = float(self.sampler.n_beta), np.array(self.steps)
        settings = (self.friction, self.quadratic, n_beta, self.localization, n_beta * rounding, self.independent)
        return AnchoredEstimate(energy, control, pull, force, echo, steps, *settings)

    def outcome(self, last: AnchoredEstimate) -> AnchoredEstimate:
        """Choose the estimate to report when the steps have run out.

        Chains that have just started again say less than they did before, so an earlier run may be given, as doubted.
        """
        if last.health != "ok" and self.longest and (last.strain > 1 or self.longest.steps.sum() > last.steps.sum()):
            return replace(self.longest, doubted=True)
        return last

    def adjust(self, estimate: AnchoredEstimate) -> None:
        """Adapt the chains after a round: shorten a step that was too long and drop its draws, or grow a short one."""
        if self.independent:
            if not estimate.bias <= _BIASED * max(self.sampler.precision * estimate.value, estimate.rounding):
                self.independent, self.echoing, self.draws, self.steps = False, True, [], []
            return
        assert self.state is not None
        strain = max(estimate.strain, _EXPLODED * (estimate.imbalance > 0))
        self.echoing = strain > 1 or estimate.curvature > _GENTLE
        if strain > 1:
            self.ceiling = self.step * (_MARGIN if strain < _EXPLODED else 0.5)
            self.step /= min(strain / _MARGIN, _SHARPEST_CUT)
            self.draws, self.echoes, self.steps = [], [], []
            if strain >= _EXPLODED:
                self.friction = FIRST_FRICTION
                self.state.zero_()
            return
        if not (self.longest and self.longest.steps.sum() > estimate.steps.sum()):
            self.longest = estimate
        if strain < _MARGIN / 2:
            self.step = min(2 * self.step, self.ceiling)
        if estimate.imbalance < 0 and not self.echoes:  # where there are batches, their noise needs the friction
            self.friction = max(self.friction / 2, LEAST_FRICTION)
